"""Compile the step for GPUs or TPUs that are not here, with their real compiler, and say what came out.

It needs `jax[cuda13]` or `jax[tpu]`, and no device. It finds what lowering does not: a kernel that its
compiler refuses or that outgrows its memory, an unknown option, a product that did not stay in eight bits.
"""

import os
import re
from collections import Counter
from pathlib import Path

from benchmarks.llama import LLAMA_1B, ROW_LENGTH, ROWS_PER_DEVICE
from benchmarks.options import Parser

# What XLA asks a device for, as an H100 SXM answers.
H100 = """
platform_name: "CUDA"
device_description_str: "NVIDIA H100 80GB HBM3"
runtime_version { major: 13 }
dnn_version_info { major: 9 minor: 12 }
gpu_device_info {
  cuda_compute_capability { major: 9 feature_extension: ACCELERATED_FEATURES }
  core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
  threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  registers_per_block_limit: 65536 registers_per_core_limit: 65536
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448 shared_memory_per_core: 233472
  l2_cache_size: 52428800 device_memory_size: 85000000000 memory_bandwidth: 3350000000000
}
"""


def absent_devices(name: str) -> list:
    """Before JAX starts. `name` is "h100:COUNT", or a TPU topology such as "v5e:2x2"."""
    # The TPU's library would otherwise ask the cloud's metadata server what machine this is.
    os.environ |= {"JAX_PLATFORMS": "cpu", "TPU_SKIP_MDS_QUERY": "1", "TPU_WORKER_HOSTNAMES": "localhost"}
    from jax.experimental.topologies import get_topology_desc

    kind, _, count = name.partition(":")
    if kind == "h100":
        return get_topology_desc(kind, "cuda", target_config=H100, topology=f"1x1x{count or 1}").devices
    return get_topology_desc(name, "tpu").devices


def main() -> None:
    parser = Parser("absent", __doc__)
    parser.add_argument("devices", help='"h100:COUNT", or a TPU topology such as "v5e:2x2"')
    parser.add_argument("--precision", default="bfloat16", choices=["bfloat16", "fp8", "int8"])
    parser.add_argument("--remat", default="none", choices=["none", "selective", "offload", "full"])
    parser.add_count("--rows", ROWS_PER_DEVICE, "on each device")
    parser.add_argument("--hlo", type=Path, help="write the compiled program to this file")
    arguments = parser.parse_args()
    devices = absent_devices(arguments.devices)

    from headway import models, sharding
    from headway.config import Config
    from headway.plan.planning import make_plan
    from headway.plan.sheets import GIB, data_sheet
    from headway.training.job import Job
    from headway.training.starting import compile_update

    settings = {
        "data.seq_len": ROW_LENGTH,
        "train.batch_size": arguments.rows * len(devices),
        "train.remat": arguments.remat,
        "train.microbatches": 1,
        "sharding.fsdp": len(devices),
        "precision.compute": arguments.precision,
    }
    config, model = Config().replace(settings), models.describe(LLAMA_1B, "Llama 3.2 1B")
    layout = make_plan(model, config, data_sheet(arguments.devices.partition(":")[0]), len(devices)).best
    mesh = sharding.make_mesh(layout.mesh_sizes, devices)
    compiled = compile_update(Job(config, None, None, model, layout, mesh, []))

    text, memory = compiled.as_text(), compiled.memory_analysis()
    if arguments.hlo:
        arguments.hlo.write_text(text)
    calls = re.findall(r'custom_call_target="([^"]+)"', text)
    calls += re.findall(r" ((?:all-gather|all-reduce|reduce-scatter|all-to-all)(?:-start)?)\(", text)
    print(f"Llama 3.2 1B compiles for {len(devices)} x {devices[0].device_kind}, in {arguments.precision}.")
    used = memory.argument_size_in_bytes + memory.temp_size_in_bytes
    print(f"Memory of each: {used / GIB:.1f} GiB, where the planner expects {layout.memory / GIB:.1f}.")
    for name, count in Counter(calls).most_common():
        print(f"{count:5} {name}")


if __name__ == "__main__":
    main()
