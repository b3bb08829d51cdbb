"""The tokens that a model is verified on."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from headway import hub
from headway.bringup.shrinking import text_part
from headway.errors import InputError
from headway.layers.rope import Dynamic, ShortOrLong
from headway.models import Model

SHRUNK_LENGTH = 160
REAL_LENGTH = 256
# The default length passes windows up to this size. The reference's memory grows with its square.
LONGEST_REACH = 2048
# Trained weights get prose. On nonsense they can amplify rounding fifty times at a single token.
SENTENCES = (
    "The ferry leaves the harbour at 6:40 each morning, unless the fog is too thick to see the far pier.",
    "A triangle with sides of 3, 4 and 5 has a right angle, because 9 + 16 = 25.",
    "To make the dough, stir 500 grams of flour into warm water, add salt, and leave it overnight.",
    '"Where did you put the keys?" she asked, and he pointed at the drawer beside the stove.',
    "Rivers carry sand and silt to the coast, where the current slows and a delta begins to form.",
    "The function returns None if the list is empty; otherwise it returns max(values) - min(values).",
    "By the end of the century, railways had cut the journey from nine days to fourteen hours.",
    "Bees find their way home by the angle of the sun, and tell each other of flowers by dancing.",
    "Please send the signed form by Friday, so that we can book the room before the holidays.",
    "Nobody in the village remembered who had planted the oak, or why it stood so far from the road.",
    "A cold front will bring rain to the north on Tuesday, with clearer skies later in the week.",
    "The orchestra tuned, the lights went down, and for a moment the whole hall was silent.",
)


def default_length(model: Model, shrunk: bool) -> int:
    past = [reach + 32 for reach in _reaches(model) if reach <= LONGEST_REACH]
    length = max([SHRUNK_LENGTH if shrunk else REAL_LENGTH, *past])
    return min(length, model.length_limit or length)


def choose(source: hub.Source, model: Model, length: int, seed: int) -> np.ndarray:
    """Shuffled sentences where the source has a tokenizer, and random ids where it has none."""
    random = np.random.default_rng(seed)
    plain = np.setdiff1d(np.arange(model.vocab_size), _special(hub.read_config(source)))
    with suppress(InputError):
        # Every sentence has more than ten tokens.
        rounds = (random.permutation(SENTENCES) for _ in range(1 + length // (10 * len(SENTENCES))))
        ids = np.array(
            hub.load_tokenizer(source)(" ".join(np.concatenate(list(rounds))), verbose=False)["input_ids"]
        )
        if len(ids := ids[np.isin(ids, plain)]) >= length:
            return ids[:length].astype(np.int32)
    return random.choice(plain, length).astype(np.int32)


def check(tokens: np.ndarray, model: Model, origin: str) -> None:
    if not 2 <= len(tokens) <= (model.length_limit or len(tokens)):
        most = f"from 2 to {model.length_limit:,}" if model.length_limit else "2 or more"
        raise InputError(f"{origin}: {len(tokens):,} tokens will not do. The model takes {most}.")
    if tokens.max() >= model.vocab_size:
        raise InputError(
            f"{origin} holds the token {tokens.max():,}, and the model's vocabulary has {model.vocab_size:,}. "
            "The outputs are of another model."
        )


def unreached(model: Model, length: int) -> list[str]:
    return [
        f"The {what} at {reach:,} tokens was not reached. --shrink checks it, as does --length {reach + 32}."
        for reach, what in _reaches(model).items()
        if length <= reach and (what != "window" or reach < model.max_length)
    ]


def rope_switches(model: Model) -> list[int]:
    """The lengths beyond which RoPE gives a whole example other angles."""
    scalings = (rope.scaling for rope in model.ropes)
    return sorted({each.original_length for each in scalings if isinstance(each, Dynamic | ShortOrLong)})


def _reaches(model: Model) -> dict[int, str]:
    """The lengths beyond which the model does something new."""
    layers = [layer for block in dict.fromkeys(model.blocks) for layer in block.walk()]
    found = {window: "window" for layer in layers if (window := getattr(layer, "window", None))}
    return found | dict.fromkeys(rope_switches(model), "change of RoPE")


def _special(config: Mapping[str, Any]) -> list[int]:
    """Ids to leave out: some would call for an image, and PyTorch gives padding's no gradient."""
    special = [0]
    for key, value in [*config.items(), *text_part(config).items()]:
        if key.endswith(("_token_id", "_token_index")) and key != "bos_token_id":
            special += [each for each in (value if isinstance(value, list) else [value]) if type(each) is int]
    return special
