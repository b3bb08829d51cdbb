"""The `optimizer` section."""

from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from headway.config.section import Section

Decay = Annotated[float, Field(ge=0, lt=1)]
# The settings that only some rules read.
READERS = {
    "beta1": ("adamw", "muon"),
    "beta2": ("adamw", "muon"),
    "epsilon": ("adamw", "muon"),
    "momentum": ("muon", "sgd"),
    "moments": ("adamw", "muon", "sgd"),
}
USUAL_MOMENTUM = {"muon": 0.95, "sgd": 0.0}


class OptimizerSettings(Section):
    name: Literal["adamw", "muon", "adafactor", "sgd"] = "adamw"
    """The update rule. `muon` leaves all but the blocks' matrices to AdamW."""
    learning_rate: NonNegativeFloat | None = None
    """The peak rate. AdamW's and Muon's default: 2e-5 when fine-tuning, 2e-4 with LoRA, 6e-4 from scratch.

    DPO takes a twentieth of the first two.
    """
    schedule: Literal["cosine", "linear", "constant", "wsd"] = "cosine"
    """How the rate falls after the warm-up. `wsd` holds the peak, and falls linearly over `decay_steps`."""
    warmup_steps: NonNegativeInt | None = None
    """Steps over which the rate rises to its peak. Default: 5% of the run, or 0 if `constant`."""
    decay_steps: PositiveInt | None = None
    """The last steps of a `wsd` schedule, over which the rate falls. Default: 20% of the run."""
    final_fraction: Annotated[float, Field(ge=0, le=1)] = 0.1
    """The last step's rate, as a share of the peak."""
    weight_decay: NonNegativeFloat = 0.0
    """Decoupled decay. Norms and biases get none."""
    clip_norm: NonNegativeFloat = 1.0
    """The largest global norm of a gradient; 0 turns clipping off."""
    beta1: Decay = 0.9
    """AdamW's decay of the gradient's running mean."""
    beta2: Decay = 0.999
    """AdamW's decay of the squared gradient's running mean."""
    epsilon: PositiveFloat = 1e-8
    """Added to the root of AdamW's second moment."""
    momentum: Decay | None = None
    """Of Muon, by default 0.95, or of SGD, by default 0."""
    moments: Literal["float32", "bfloat16"] = "float32"
    """The type in which moments are kept. bfloat16 halves them, and is rounded so that they still decay."""

    @model_validator(mode="after")
    def _refuse_what_would_do_nothing(self) -> Self:
        for key in self.changed():
            if self.name not in (readers := READERS.get(key, (self.name,))):
                raise ValueError(
                    f"{self.name} would ignore {key}. Unset it, or set optimizer.name to {' or '.join(readers)}"
                )
        if self.name == "sgd" and self.moments != "float32" and not self.momentum:
            raise ValueError(
                "sgd keeps no moments without momentum. Set optimizer.momentum, or unset moments"
            )
        if self.decay_steps and self.schedule != "wsd":
            raise ValueError('decay_steps needs optimizer.schedule = "wsd". Set that, or unset it')
        return self

    @property
    def resolved_momentum(self) -> float | None:
        return USUAL_MOMENTUM.get(self.name) if self.momentum is None else self.momentum
