"""The `data` settings that turn a conversation into tokens and targets."""

from typing import Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from headway.config.section import Section, check_storable


class FormattingSettings(Section):
    chat_template: str | None = None
    """A Jinja file that replaces the tokenizer's chat template."""
    template_args: dict[str, Any] = Field(default_factory=dict)
    """Variables for the chat template, such as `enable_thinking`."""
    train_on: Literal["assistant", "last", "all"] = "assistant"
    """Which tokens of a conversation count in the loss: every reply, the last reply, or all of them."""
    fold_system: bool = False
    """Put the system message at the start of the first user turn, for templates that have no place for it."""
    reasoning: Literal["template", "inline", "drop"] = "template"
    """Hand reasoning to the template, write it into the reply between `<think>` tags, or leave it out."""
    split_replies: bool = False
    """Make one example of each reply, so that reasoning which a later turn would strip is trained too."""
    initialize_chat_tokens: bool = False
    """Give new first weights to the chat template's tokens that a base model was never trained on."""

    _tables = field_validator("template_args")(check_storable)

    @model_validator(mode="after")
    def _train_each_token_once(self) -> Self:
        if self.split_replies and self.train_on == "all":
            raise ValueError(
                'split_replies with train_on = "all" would train each prompt many times; unset one'
            )
        return self
