"""MaxText's own training loop on a job's packed rows: `python -m benchmarks.peers.maxtext_trainer JOB`.

It trains a Llama of the model's shape from random weights, which take as long as any others, and saves nothing.
"""

import json
import os
import sys
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.peers.job import (
    CLIP_NORM,
    IGNORED,
    LEARNING_RATE,
    Job,
    Step,
    StepLog,
    count_tokens,
    examples_of,
    read_steps,
)

LOCAL = {
    "hardware": "cpu",
    "skip_jax_distributed_system": True,
    "enable_checkpointing": False,
    "enable_goodput_recording": False,
    "monitor_goodput": False,
    "monitor_step_time_deviation": False,
    "enable_gcp_goodput_metrics": False,
    "enable_gcp_step_deviation_metrics": False,
    "enable_tensorboard": False,
    "log_config": False,
}
# Its other attention kernels are for GPUs and TPUs.
TUNED = {"attention": "dot_product", "remat_policy": "none", "scan_layers": False, "enable_dropout": False}


def refuse_network(event: str, arguments: tuple[Any, ...]) -> None:
    """Its libraries have clients of Google Cloud. All are turned off, and one that was missed stops the run."""
    if event in ("socket.connect", "socket.getaddrinfo", "socket.gethostbyname"):
        raise SystemExit(f"MaxText asked for the network: {event}{arguments}")


def shape_of(config: dict[str, Any]) -> dict[str, Any]:
    if config["model_type"] != "llama":
        raise SystemExit(f"This peer takes a Llama, not a {config['model_type']}.")
    return {
        "decoder_block": "llama2",
        "base_emb_dim": config["hidden_size"],
        "base_mlp_dim": config["intermediate_size"],
        "base_num_decoder_layers": config["num_hidden_layers"],
        "base_num_query_heads": config["num_attention_heads"],
        "base_num_kv_heads": config["num_key_value_heads"],
        "head_dim": config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"],
        "vocab_size": config["vocab_size"],
        "logits_via_embedding": config["tie_word_embeddings"],
    }


def pack(step: Step, length: int) -> dict[str, np.ndarray]:
    tokens, positions, segments, targets = np.zeros((4, len(step), length), np.int32)
    for number, row in enumerate(step):
        stop = 0
        for segment, example in enumerate(row, 1):
            start, stop = stop, stop + len(example["input_ids"])
            own = number, slice(start, stop)
            tokens[own], positions[own], segments[own] = example["input_ids"], range(stop - start), segment
            targets[own] = [*example["labels"][1:], IGNORED]
    return {
        "inputs": tokens,
        "inputs_position": positions,
        "inputs_segmentation": segments,
        "targets": np.maximum(targets, 0),
        "targets_position": positions,
        "targets_segmentation": segments * (targets != IGNORED),
    }


def train(job: Job) -> None:
    os.environ["DECOUPLE_GCLOUD"] = "TRUE"
    sys.addaudithook(refuse_network)
    import jax
    import maxtext
    from maxtext.input_pipeline.synthetic_data_processing import SyntheticDataIterator
    from maxtext.trainers.pre_train import train as loop

    steps, log = read_steps(job.steps), StepLog(job.out)
    batches, iterate = (pack(step, job.length) for step in steps), loop.training_loop_iteration

    def logged_iteration(device: dict[str, Any], host: dict[str, Any], *rest: Any, **options: Any) -> Any:
        metrics = jax.block_until_ready(iterate(device, host, *rest, **options))
        log.add(count_tokens(examples_of([steps[host["step"]]])))
        return metrics

    SyntheticDataIterator.__next__ = lambda _: next(batches)
    loop.training_loop_iteration = logged_iteration
    settings = {
        **LOCAL,
        **TUNED,
        **shape_of(json.loads(Path(job.model, "config.json").read_text())),
        "run_name": "peer",
        "base_output_directory": job.out,
        "jax_cache_dir": Path(job.out, "cache"),
        "dataset_type": "synthetic",
        "steps": len(steps),
        "per_device_batch_size": len(steps[0]),
        "max_target_length": job.length,
        "dtype": job.precision,
        "learning_rate": LEARNING_RATE,
        "gradient_clipping_threshold": CLIP_NORM,
    }
    defaults = Path(maxtext.__file__).parent / "configs" / "base.yml"
    loop.main(["train", str(defaults), *(f"{key}={value}" for key, value in settings.items())])


if __name__ == "__main__":
    train(Job.from_json(sys.argv[1]))
