"""The `evaluation` section: which step of a run is best, when the run gives up, and what it is asked."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, NonNegativeFloat, PositiveInt, model_validator

from headway.config.section import Section

RISING = ("accuracy", "margin", "chosen_reward")


def _one_or_several(prompts: Any) -> Any:
    return [prompts] if isinstance(prompts, str) else prompts


Prompts = Annotated[list[Annotated[str, Field(min_length=1)]], BeforeValidator(_one_or_several)]


class EvaluationSettings(Section):
    metric: str = "eval_loss"
    """The key of `metrics.jsonl` that says which step is best, such as `eval_loss/SET` or `eval_reward_accuracy`."""
    goal: Literal["auto", "min", "max"] = "auto"
    """Which way is better. `auto` is `max` for an accuracy, a margin or the chosen reward, and `min` for all else."""
    patience: PositiveInt | None = None
    """Turns on early stopping: the run ends after this many evaluations in a row without improvement."""
    min_improvement: NonNegativeFloat = 0.0
    """A smaller gain than this is no improvement, for `patience`."""
    prompts: Prompts = Field(default_factory=list)
    """The report shows the model's greedy replies to these, from each evaluation and from the end."""
    max_tokens: PositiveInt = 128
    """The longest reply to one of the prompts."""

    @property
    def sign(self) -> int:
        """Times the metric, it is lowest at the best step."""
        term = self.metric.partition("/")[0]
        rises = any(word in term for word in RISING) if self.goal == "auto" else self.goal == "max"
        return -1 if rises else 1

    @model_validator(mode="after")
    def _refuse_what_would_do_nothing(self) -> Self:
        for key, needed in (("min_improvement", "patience"), ("max_tokens", "prompts")):
            if key in self.changed() and not getattr(self, needed):
                raise ValueError(f"{key} needs evaluation.{needed}. Set that, or unset it")
        return self
