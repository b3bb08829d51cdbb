"""Chat tokens that a base model has in its vocabulary, but never met in training.

Tokens that never occur all get the same updates, so their rows end up alike, or at zero. The model can
then neither tell them apart nor learn to write one of them, and its replies never end.
"""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jaxtyping import Array, Bool, Float, Int

from headway import hub
from headway.config.formatting import FormattingSettings
from headway.data.batches import TrainingData
from headway.data.formatting import vocabulary
from headway.data.formatting.tokenizer import Tokenizer
from headway.errors import Tell

Table = Float[Array, "vocab embed"]

# As a share of a typical row's distance from the mean.
ALIKE = 0.06
# As a share of each column's deviation: enough to separate tokens that are spelled with the same pieces.
NOISE = 0.2
SAMPLED_ROWS = 16


def check_chat_tokens(
    tables: Mapping[str, Table],
    source: hub.Source,
    settings: FormattingSettings,
    training: TrainingData | None,
    tell: Tell,
) -> dict[str, Table]:
    """Warns of untrained chat tokens, or returns the tables with new rows for them if the settings ask.

    `tables` are the embedding and, if it is not tied, the head. Every host must call this.
    """
    initialize = settings.initialize_chat_tokens
    suspects = np.zeros(min(len(table) for table in tables.values()), bool)
    if training and training.chat_template:
        # Templates also mention tokens that this data never needs, such as those for images.
        tokens = _chat_tokens(source, training, only_used=not initialize)
        suspects[[token for token in tokens if token < len(suspects)]] = True
    if jax.process_count() > 1:
        suspects = multihost_utils.broadcast_one_to_all(suspects)
    ids = np.flatnonzero(suspects)
    if len(ids):
        ids = ids[np.any([_on_host(_are_untrained(table, ids)) for table in tables.values()], axis=0)]
    if not len(ids):
        if initialize:
            tell("data.initialize_chat_tokens changes nothing: the data needs no token that is untrained.")
        return {}

    tokenizer = Tokenizer(source)
    texts = [tokenizer.decode([token]) for token in ids.tolist()]
    if not initialize:
        tell(
            f"Warning: the model seems never to have been trained on {', '.join(texts)}, so it may not learn "
            "to stop. Set data.initialize_chat_tokens = true, or start from an instruction-tuned model."
        )
        return {}
    tell(f"Initialised the chat tokens that the model was never trained on: {', '.join(texts)}.")
    shares = np.zeros((len(ids), len(suspects)), np.float32)
    for row, text in zip(shares, texts, strict=True):
        # In two parts, the text is no longer recognised as the token.
        spelling = tokenizer.encode(text[:1]) + tokenizer.encode(text[1:])
        np.add.at(row, spelling, 1 / len(spelling))
    return {
        name: jax.jit(_with_new_rows, out_shardings=table.sharding)(table, ids, shares)
        for name, table in tables.items()
    }


def _chat_tokens(source: hub.Source, training: TrainingData, *, only_used: bool) -> list[int]:
    """The template's added tokens. With `only_used`, those that end a reply or stand in the first rows."""
    batch = training.batch(0, range(SAMPLED_ROWS))
    used = {*training.stop_tokens, *np.unique(batch["tokens"][batch["segments"] > 0]).tolist()}
    tokens = vocabulary.load_conventions(source).markers(training.chat_template or "").values()
    return [token for token in tokens if token in used or not only_used]


@jax.jit
def _are_untrained(table: Table, ids: Int[np.ndarray, " tokens"]) -> Bool[Array, " tokens"]:
    """Whether each of these rows is almost zero, the table's mean, or another row."""
    table = table.astype(jnp.float32)
    mean = table.mean(axis=0)
    rows = table[ids] - mean
    spreads, own = jnp.square(table - mean).sum(axis=1), jnp.square(rows).sum(axis=1)
    products = jnp.einsum("ve,te->vt", table, rows, precision="highest") - (rows * mean).sum(axis=1)
    distances = spreads[:, None] + own - 2 * products
    to_others = jnp.where(jnp.arange(len(table))[:, None] == ids, jnp.inf, distances).min(axis=0)
    to_zero = jnp.square(table[ids]).sum(axis=1)
    return jnp.minimum(to_others, jnp.minimum(own, to_zero)) < ALIKE**2 * spreads.mean()


def _with_new_rows(
    table: Table, ids: Int[np.ndarray, " tokens"], shares: Float[np.ndarray, "tokens vocab"]
) -> Table:
    """Each token gets the mean of the rows that spell it, and a little noise."""
    noise = jax.random.normal(jax.random.key(0), (len(ids), table.shape[1]))
    rows = jnp.matmul(shares, table, precision="highest") + NOISE * table.std(axis=0) * noise
    return table.at[ids].set(rows.astype(table.dtype))


def _on_host(array: Array) -> np.ndarray:
    return np.asarray(
        array if array.is_fully_addressable else multihost_utils.process_allgather(array, tiled=True)
    )
