import jax
import numpy as np
import pytest

from headway import models, ops, sharding
from headway.errors import HeadwayError, InputError
from headway.models import decoding
from headway.models.decoding_weights import layer_weights, outer_weights
from tests import tiny

LLAMA = tiny.llama_config(tie_word_embeddings=False)
PROMPTS = [[7, 8, 9, 10, 11], [12], [13, 14, 15]]


def uncached(model, weights):
    """The next token's logits, from the whole sequence."""

    @jax.jit
    def compute(tokens, length):
        positions = np.arange(24)[None]
        segments = (positions < length).astype(np.int32)
        hidden, _ = models.forward(model, weights, tokens, positions * segments, segments, dtype="float32")
        return models.logits(model, weights, hidden[0, length - 1])

    return lambda tokens: np.asarray(compute(np.pad(tokens, (0, 24 - len(tokens)))[None], len(tokens)))


def generate(model, weights, prompts=PROMPTS, max_tokens=8, stop_tokens=()):
    return models.generate(
        model, weights, prompts, max_tokens=max_tokens, stop_tokens=stop_tokens, dtype="float32"
    )


@pytest.fixture(scope="module")
def llama():
    """A model, its weights, and its greedy replies to `PROMPTS`, worked out with no cache."""
    model, weights = tiny.random_model(LLAMA)
    next_logits, sequences = uncached(model, weights), [list(prompt) for prompt in PROMPTS]
    for sequence in sequences:
        for _ in range(8):
            sequence.append(int(next_logits(sequence).argmax()))
    return model, weights, [sequence[-8:] for sequence in sequences]


@pytest.mark.parametrize("config", [tiny.LONG_ROPE_PHI3, tiny.GPT2], ids=["window_and_longrope", "learned"])
def test_cached_steps_give_the_logits_of_the_whole_sequence(config):
    model, weights = tiny.random_model(config)
    next_logits, sequences = uncached(model, weights), [list(prompt) for prompt in PROMPTS]
    decoder = models.Decoder(model, weights, "float32")
    scores = decoder.start(PROMPTS, 10)
    for token in range(20, 30):
        expected = np.stack([next_logits(sequence) for sequence in sequences])
        np.testing.assert_allclose(scores, expected, atol=1e-5 * np.abs(expected).max(), rtol=0)
        sequences = [[*sequence, token] for sequence in sequences]
        scores = decoder.step([token] * 3)


def test_prompts_of_unequal_length_each_get_their_own_greedy_reply(llama):
    model, weights, replies = llama
    assert generate(model, weights) == replies
    assert len({token for reply in replies for token in reply}) > 8


def test_only_weights_that_bfloat16_holds_exactly_are_decoded_from_it(llama):
    if ops.backends()["linear"] == "reference":
        pytest.skip("XLA's own product is the one in use on this processor")
    model, weights, _ = llama
    weights = {name: each.astype(jax.numpy.bfloat16).astype(np.float32) for name, each in weights.items()}
    up = next(name for name in weights if name.endswith("up_proj.weight"))
    weights[up][-1, -1, -1] = np.nextafter(weights[up][-1, -1, -1], np.float32(9))
    held = {**outer_weights(model, weights, np.float32), **layer_weights(model, weights, np.float32)[0].own()}
    narrow = {name.split(".")[-2] for name, each in held.items() if each.dtype == "bfloat16"}
    assert narrow == {"q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "down_proj", "lm_head"}
    decoder = models.Decoder(model, weights, "float32")
    decoder.start(PROMPTS[:1], 1)
    expected = uncached(model, weights)([*PROMPTS[0], 20])
    np.testing.assert_allclose(decoder.step([20])[0], expected, atol=1e-5 * np.abs(expected).max(), rtol=0)


def test_a_reply_ends_with_the_token_that_stopped_it(llama):
    model, weights, replies = llama
    stop = replies[0][2]
    expected = [reply[: reply.index(stop) + 1] if stop in reply else reply for reply in replies]
    assert generate(model, weights, stop_tokens={stop}) == expected != replies


def test_more_prompts_than_fit_a_batch_keep_their_order(llama, monkeypatch):
    model, weights, replies = llama
    monkeypatch.setattr(decoding, "MOST_ROWS", 3)
    assert generate(model, weights, PROMPTS + PROMPTS[:0:-1]) == replies + replies[:0:-1]


def test_prompts_are_batched_with_their_neighbours_in_length(monkeypatch):
    monkeypatch.setattr(decoding, "MOST_ROWS", 2)
    batches = list(decoding._batches([10, 200, 12, 190, 180, 170], max_tokens=8))
    assert batches == [([1, 3], 200), ([4, 5], 200), ([2, 0], 12)]


def test_finished_replies_leave_the_batch(llama, monkeypatch):
    model, weights, replies = llama
    rows, step = [], decoding.Decoder.step
    monkeypatch.setattr(decoding, "FEWEST_ROWS", 1)
    monkeypatch.setattr(decoding.Decoder, "step", lambda self, new: rows.append(len(new)) or step(self, new))
    stops = {replies[0][1], replies[2][1]}
    assert not stops & {replies[0][0], replies[2][0], *replies[1]}
    assert generate(model, weights, stop_tokens=stops) == [replies[0][:2], replies[1], replies[2][:2]]
    assert rows == [3] + [1] * 6


def test_the_cache_grows_when_a_reply_needs_it(llama, monkeypatch):
    model, weights, replies = llama
    starts, start = [], decoding.Decoder.start
    monkeypatch.setattr(decoding, "FIRST_ROOM", 2)
    monkeypatch.setattr(decoding.Decoder, "start", lambda *args, **kw: starts.append(1) or start(*args, **kw))
    assert generate(model, weights) == replies
    assert len(starts) == 2


def test_sharded_weights_give_the_same_replies(llama):
    model, weights, replies = llama
    mesh = sharding.make_mesh({"fsdp": jax.device_count()})
    places = {name: sharding.named(mesh, it.axes, it.shape) for name, it in model.params.items()}
    weights = jax.device_put(weights, places)
    assert not weights["lm_head.weight"].is_fully_replicated
    with jax.set_mesh(mesh):
        assert generate(model, weights) == replies


def test_a_reply_ends_at_the_last_learned_position():
    model, weights = tiny.random_model(tiny.GPT2 | {"n_positions": 10})
    assert [len(reply) for reply in generate(model, weights)] == [5, 8, 7]
    with pytest.raises(InputError, match="Prompt 1 has 10 tokens, and the model has only 10 positions"):
        generate(model, weights, [[5] * 10])


@pytest.mark.parametrize(("prompt", "message"), [([], "Prompt 2 has no tokens"), ([320], "Prompt 2 holds")])
def test_a_prompt_that_the_model_cannot_read_is_refused(llama, prompt, message):
    with pytest.raises(InputError, match=message):
        generate(*llama[:2], [[5], prompt])


def test_diverged_weights_give_an_error_and_no_reply(llama):
    model, weights, _ = llama
    with pytest.raises(HeadwayError, match="not finite"):
        generate(model, weights | {"model.norm.weight": np.full(32, np.nan, np.float32)})
