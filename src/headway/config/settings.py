"""The settings of a run. `None` and "auto" stand for a value that Headway derives."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from headway.config.checkpoint import CheckpointSettings
from headway.config.cluster import ClusterSettings
from headway.config.data import DataSettings
from headway.config.distill import DistillSettings
from headway.config.dpo import DpoSettings, conflicts
from headway.config.engines import KubernetesSettings, RaySettings, SlurmSettings
from headway.config.evaluation import EvaluationSettings
from headway.config.lora import LoraSettings, Names
from headway.config.metrics import MetricsSettings
from headway.config.optimizer import OptimizerSettings as OptimizerSettings
from headway.config.section import Section, check_home
from headway.config.sharding import ShardingSettings

Remat = Literal["none", "selective", "offload", "full"]


class ModelSettings(Section):
    source: str | None = None
    """A Hub id, a Hugging Face folder, a run folder or, for random weights, a `config.json`."""
    revision: str | None = None
    """A branch, tag or commit of a Hub model. A run pins the commit that it started from."""
    tokenizer: str | None = None
    """Where the tokenizer is, if not with the model."""
    tokenizer_revision: str | None = None
    """As `revision`, for a tokenizer from elsewhere on the Hub."""
    init: Literal["pretrained", "random"] = "pretrained"
    """Start from the source's weights, or from random ones."""

    _paths = field_validator("source", "tokenizer")(check_home)


class TrainSettings(Section):
    out: str | None = None
    """The run folder."""
    from_run: str | None = Field(default=None, min_length=1)
    """`RUN`, `RUN:STEP` or `RUN:best`, as `--from` takes: start from that run's whole state, with its settings."""
    steps: PositiveInt | None = None
    """Updates to make, over as many epochs as they need."""
    epochs: PositiveFloat | None = None
    """Passes over the data, where `steps` is not given. Default: 1."""
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    """Decides the order of the data and any random weights."""
    objective: Literal["next_token", "dpo"] = "next_token"
    """What the loss measures: each next token, or the preference for a pair's chosen reply over its rejected one."""
    z_loss: NonNegativeFloat = 0.0
    """The weight of a term that keeps the logits' log-sum-exp near zero, such as 1e-4."""
    freeze: Names | None = None
    """Weights that are not trained, by parts of their names, such as `embed_tokens` or `layers.0-11`."""
    batch_size: PositiveInt = 8
    """Rows in the global batch."""
    microbatches: PositiveInt | Literal["auto"] = "auto"
    """Parts that a batch's gradient is accumulated in. It changes memory, not the result."""
    remat: Literal["auto", Remat] = "auto"
    """Which activations are recomputed in the backward pass instead of kept."""
    eval_every: PositiveInt | None = None
    """Steps between evaluations on `data.eval`. Default: up to ten a run, costing at most about 10%."""
    deterministic: bool = False
    """On a GPU, use only kernels that give the same bits each time. A CPU or TPU always does."""
    on_bad_loss: Literal["stop", "skip", "rollback"] = "stop"
    """What follows a loss that is not finite, or spikes: stop, leave that batch out, or undo earlier steps too."""
    spike_factor: Annotated[float, Field(gt=1)] | None = None
    """A loss this many times the median of the last 50 steps is a spike. Default: no loss is."""
    rollback_steps: PositiveInt = 20
    """Steps before a bad one that `rollback` undoes, and whose batches it leaves out."""
    from_python: dict[Literal["loss", "optimizer", "data", "callbacks"], str] | None = None
    """Written by `headway.train`: the objects that it was passed, which the run then cannot do without."""

    _paths = field_validator("out")(check_home)


class PrecisionSettings(Section):
    compute: Literal["auto", "float32", "bfloat16", "fp8", "int8"] = "auto"
    """The type of products; `auto` is bfloat16 where the hardware has it. The 8-bit ones keep bfloat16 activations."""
    scaling: Literal["current", "delayed"] = "current"
    """Whether FP8 training takes a tensor's scale from the tensor itself, or from earlier steps."""
    amax_history: Annotated[int, Field(ge=1, le=65_536)] = 1024
    """Steps over which delayed scaling remembers each tensor's largest magnitude."""
    margin: Annotated[int, Field(ge=0, le=8)] = 0
    """How often a tensor may double, past what delayed scaling remembers, before it saturates."""
    frozen: Literal["auto", "float32", "bfloat16", "int8"] = "auto"
    """How frozen matrices are held. `auto` is bfloat16, unless that would round a source in a float32 run."""

    @model_validator(mode="after")
    def _refuse_what_would_do_nothing(self) -> Self:
        if self.scaling == "delayed" and self.compute != "fp8":
            raise ValueError('scaling = "delayed" needs precision.compute = "fp8". Set that, or unset it')
        if (self.compute, self.frozen) == ("fp8", "int8"):
            raise ValueError(
                "FP8 products cannot take weights that are frozen in int8. Unset precision.frozen"
            )
        for key in ("amax_history", "margin"):
            if self.scaling != "delayed" and key in self.changed():
                raise ValueError(f'{key} needs precision.scaling = "delayed". Set that, or unset it')
        return self


class ExportSettings(Section):
    dtype: Literal["float32", "bfloat16", "float16"] | None = None
    """The type of the exported weights. Default: the source's, or bfloat16 if it was quantised."""


class Config(Section):
    model: ModelSettings = Field(default_factory=ModelSettings)
    data: DataSettings = Field(default_factory=DataSettings)
    train: TrainSettings = Field(default_factory=TrainSettings)
    optimizer: OptimizerSettings = Field(default_factory=OptimizerSettings)
    precision: PrecisionSettings = Field(default_factory=PrecisionSettings)
    lora: LoraSettings = Field(default_factory=LoraSettings)
    distill: DistillSettings = Field(default_factory=DistillSettings)
    dpo: DpoSettings = Field(default_factory=DpoSettings)
    sharding: ShardingSettings = Field(default_factory=ShardingSettings)
    checkpoint: CheckpointSettings = Field(default_factory=CheckpointSettings)
    evaluation: EvaluationSettings = Field(default_factory=EvaluationSettings)
    export: ExportSettings = Field(default_factory=ExportSettings)
    metrics: MetricsSettings = Field(default_factory=MetricsSettings)
    cluster: ClusterSettings = Field(default_factory=ClusterSettings)
    ray: RaySettings = Field(default_factory=RaySettings)
    slurm: SlurmSettings = Field(default_factory=SlurmSettings)
    kubernetes: KubernetesSettings = Field(default_factory=KubernetesSettings)

    @model_validator(mode="after")
    def _add_z_loss_to_the_usual_loss(self) -> Self:
        if self.train.z_loss and (self.distill.teacher or self.train.objective != "next_token"):
            raise ValueError(
                "train.z_loss goes with the next-token loss alone, not DPO or distillation. Unset it"
            )
        return self

    @model_validator(mode="after")
    def _read_what_the_objective_needs(self) -> Self:
        is_dpo = self.train.objective == "dpo"
        found = ["distill.teacher"] if is_dpo and self.distill.teacher else []
        if found := found + conflicts(is_dpo, self.dpo, self.data):
            relation = "cannot go with" if is_dpo else "does nothing without"
            raise ValueError(f'{found[0]} {relation} train.objective = "dpo". Change one of them')
        self.__dict__["data"] = self.data.of_pairs(is_dpo)
        return self

    def flat(self) -> dict[str, Any]:
        """Every value by its `section.key`."""
        sections = self.model_dump(mode="json")
        return {f"{name}.{key}": value for name, keys in sections.items() for key, value in keys.items()}

    def replace(self, values: dict[str, Any]) -> Self:
        """A copy with other values, given by `section.key`."""
        sections = self.model_dump(mode="json", exclude_unset=True)
        for name, value in values.items():
            section, key = name.split(".")
            sections.setdefault(section, {})[key] = value
        return self.model_validate(sections)
