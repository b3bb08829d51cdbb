"""The variables from which a worker learns its rank, and where to meet the others."""

import os
import sys

from headway.supervisor.link import Message
from headway.supervisor.program import Program


def rank_variables(order: Message, index: int, local: int, program: Program) -> dict[str, str]:
    """For process `local` of host `index`: those that `jax.distributed` and torchrun's programs read."""
    hosts, each = len(order["hosts"]), program.processes
    address, (jax_port, torch_port) = order["address"], order["ports"]
    rank, size = index * each + local, hosts * each
    values: dict[str, object] = {"RANK": rank, "WORLD_SIZE": size}
    values |= {"LOCAL_RANK": local, "LOCAL_WORLD_SIZE": each}
    if size > 1 or not program.is_trainer:
        host = f"[{address}]" if ":" in address else address
        values["JAX_COORDINATOR_ADDRESS"] = f"{host}:{jax_port}"
        values |= {"JAX_NUM_PROCESSES": size, "JAX_PROCESS_ID": rank}
    if not program.is_trainer:
        values |= {"MASTER_ADDR": address, "MASTER_PORT": torch_port, "GROUP_RANK": index, "NODE_RANK": index}
        defaults = {"PYTHONUNBUFFERED": "1", "PYTHONFAULTHANDLER": "1"}
        if address.startswith("127.") and sys.platform == "linux":
            defaults |= {"GLOO_SOCKET_IFNAME": "lo", "JAX_COORDINATOR_BIND_ADDRESS": f"{address}:{jax_port}"}
        values |= {name: value for name, value in defaults.items() if name not in os.environ}
    return {name: str(value) for name, value in values.items()}
