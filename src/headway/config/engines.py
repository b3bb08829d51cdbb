"""What Ray, Slurm and Kubernetes need to know. A section counts only when `cluster.engine` names it."""

import re
from typing import Annotated, Any

from pydantic import AfterValidator, Field, PositiveFloat, field_validator

from headway.config.section import Section, check_storable


def _shaped(pattern: str, advice: str) -> AfterValidator:
    def check(value: Any) -> Any:
        if not re.fullmatch(pattern, str(value)):
            raise ValueError(advice)
        return value

    return AfterValidator(check)


Word = Annotated[str, _shaped(r"[^\s\x00]+", "give one word, with no space in it")]
Gpus = Annotated[
    int | str, _shaped(r"([\w.-]+:)?[1-9]\d*", 'give a count, or a type and a count as in "h100:8"')
]
Option = Annotated[str, _shaped(r"--[\w-]+(=[^\n\r\x00]*)?", 'write each option as in "--qos=high"')]
Name = Annotated[
    str, _shaped(r"[a-z0-9]([a-z0-9.-]*[a-z0-9])?", "a name has lower-case letters, digits and -")
]
Mount = Annotated[str, _shaped(r"/[^:]+", 'give each claim an absolute path, as in {my-claim = "/work"}')]


class RaySettings(Section):
    address: Word = "auto"
    """The cluster's head, as `host:port`. `auto` is `RAY_ADDRESS`, or the cluster that this machine is in."""
    resources: dict[str, PositiveFloat] = Field(default_factory=dict)
    """What each host reserves, as in `{GPU = 8}`. Default: one CPU, and the largest node's GPUs or TPUs."""


class SlurmSettings(Section):
    partition: Word | None = None
    """The partition to queue in. Default: the cluster's."""
    account: Word | None = None
    """The account to charge. Default: yours."""
    gpus: Gpus | None = None
    """GPUs on each node: a count, or a type and a count as in "h100:8"."""
    whole_nodes: bool = True
    """Ask for all of each node's cores and memory. Without it, give `--cpus-per-task` and `--mem` in `options`."""
    setup: list[str] = Field(default_factory=list)
    """Shell lines that the job runs first, such as "module load cuda". One that fails ends the job."""
    options: list[Option] = Field(default_factory=list)
    """More options for sbatch, such as "--qos=high"."""


class KubernetesSettings(Section):
    image: Word | None = None
    """A container image in which `python` has Headway."""
    namespace: Name | None = None
    """Where the run's objects go. Default: that of kubectl's current context."""
    volumes: dict[Name, Mount] = Field(default_factory=dict)
    """Volume claims and where every pod mounts them, as in `{my-claim = "/work"}`. One holds the run folder."""
    resources: dict[str, int | float | str] = Field(default_factory=dict)
    """What each host's pod gets, as in `{"nvidia.com/gpu" = 8, memory = "900Gi"}`."""
    node_selector: dict[str, str] = Field(default_factory=dict)
    """Labels of the nodes to train on."""
    labels: dict[str, str] = Field(default_factory=dict)
    """Labels for the JobSet, as in `{"kueue.x-k8s.io/queue-name" = "my-queue"}`."""
    annotations: dict[str, str] = Field(default_factory=dict)
    """Annotations for each host's pod, such as those that attach an RDMA network or mount a bucket."""
    secrets: list[Name] = Field(default_factory=list)
    """Secrets whose keys become environment variables, such as `HF_TOKEN`."""
    pod: dict[str, Any] = Field(default_factory=dict)
    """More fields for every pod's spec, such as `tolerations` or `imagePullSecrets`."""
    cordon: bool = True
    """Let the controller cordon a quarantined node. That takes a ClusterRole which may patch nodes."""

    _tables = field_validator("pod")(check_storable)
