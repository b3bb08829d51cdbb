"""The `distill` section: a frozen teacher whose next-token distribution the model learns."""

from typing import Annotated, Literal, Self

from pydantic import Field, field_validator, model_validator

from headway.config.section import Section, check_home


class DistillSettings(Section):
    teacher: str | None = Field(default=None, min_length=1)
    """Turns on distillation: a Hub id, a Hugging Face folder or a run folder, with the model's vocabulary."""
    revision: str | None = None
    """A branch, tag or commit of a teacher on the Hub. A run pins the commit that it started from."""
    weight: Annotated[float, Field(ge=0, le=1)] = 0.5
    """The loss is weight * temperature² * KL + (1 - weight) * cross-entropy."""
    temperature: Annotated[float, Field(gt=0, le=1000)] = 1.0
    """Both models' logits are divided by it for the KL."""
    direction: Literal["forward", "reverse"] = "forward"
    """The forward KL covers all that the teacher might say; the reverse one keeps to what it finds likeliest."""

    _paths = field_validator("teacher")(check_home)

    @model_validator(mode="after")
    def _refuse_what_would_do_nothing(self) -> Self:
        if not self.teacher and (idle := self.changed()):
            raise ValueError(f"{idle[0]} needs distill.teacher. Set that, or unset it")
        return self
