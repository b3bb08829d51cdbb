import jax
import numpy as np
import pytest

from headway.layers import GatedDelta, Scope
from headway.ops.delta_rule import delta_rule
from headway.ops.reference.delta_rule import CHUNK, in_chunks
from tests.layers.back_ends import on_each_back_end
from tests.layers.float64 import assert_close, assert_gradients, random_weights, sigmoid, widened

KEY_HEADS, HEADS, KEY, VALUE = 2, 4, 6, 5
KERNELS = ("convolve", "convolve_gradient", "delta_rule", "delta_rule_gradient")


def recurrence(query, key, value, rate, log_decay, resets, memory):
    query, key = (np.repeat(x, value.shape[2] // key.shape[2], axis=2) for x in (query, key))
    output = np.zeros(value.shape)
    for t in range(value.shape[1]):
        memory = memory * (np.exp(log_decay[:, t]) * ~resets[:, t, None])[..., None, None]
        error = value[:, t] - np.einsum("bhk,bhkv->bhv", key[:, t], memory)
        memory = memory + np.einsum("bh,bhk,bhv->bhkv", rate[:, t], key[:, t], error)
        output[:, t] = np.einsum("bhk,bhkv->bhv", query[:, t], memory)
    return output, memory


def inputs(length):
    random = np.random.default_rng(0)
    key = random.standard_normal((2, length, KEY_HEADS, KEY))
    arrays = {
        "query": random.standard_normal(key.shape),
        "key": key / np.linalg.norm(key, axis=-1, keepdims=True),
        "value": random.standard_normal((2, length, HEADS, VALUE)),
        "rate": random.uniform(0, 1, (2, length, HEADS)),
        "log_decay": -random.uniform(0, 1, (2, length, HEADS)) * [0.001, 0.02, 0.3, 4],
        "memory": random.standard_normal((2, HEADS, KEY, VALUE)),
    }
    return {name: array.astype(np.float32) for name, array in arrays.items()}


def assert_follows_the_recurrence(arrays, resets):
    found = jax.jit(in_chunks)(**arrays, resets=resets)
    for own, expected in zip(found, recurrence(**widened(arrays), resets=resets), strict=True):
        assert_close(own, expected)


@pytest.mark.parametrize("length", [1, 21, 3 * CHUNK + 7])
def test_chunks_give_what_the_recurrence_does(length):
    resets = np.zeros((2, length), bool)
    resets[1] = np.isin(np.arange(length), [0, 9, 10, CHUNK - 1, 2 * CHUNK])
    assert_follows_the_recurrence(inputs(length), resets)


def test_repeated_keys_and_steep_decays_lose_no_digits():
    arrays = inputs(3 * CHUNK + 7)
    arrays["key"][:] = arrays["key"][:, :1]
    arrays["rate"][0], arrays["log_decay"][0] = 1, 0
    arrays["log_decay"][1, ::20] = -5000
    assert_follows_the_recurrence(arrays, np.zeros(arrays["rate"].shape[:2], bool))


def test_gradients_are_those_of_the_recurrence():
    arrays = inputs(CHUNK + 20)
    resets = np.stack([np.arange(CHUNK + 20) == place for place in (30, CHUNK + 5)])
    probe = np.random.default_rng(3).standard_normal(arrays["value"].shape, np.float32)

    def probed(rule):
        return lambda arrays: (rule(**arrays, resets=resets)[0] * probe).sum()

    assert_gradients(jax.jit(jax.grad(probed(in_chunks)))(arrays), probed(recurrence), arrays)


def whole_op(inputs, kernel, rate, log_decay, segments, memory):
    (rows, length), (heads, key_size, value_size) = segments.shape, memory.shape[1:]
    earlier, mixed = inputs.shape[1] - length, np.zeros((rows, length, inputs.shape[2]))
    for row, token, back in np.ndindex(rows, length, len(kernel)):
        if token - back >= -earlier and segments[row, max(token - back, 0)] == segments[row, token]:
            mixed[row, token] += inputs[row, earlier + token - back] * kernel[-1 - back]
    both, value = np.split(mixed * sigmoid(mixed), [-heads * value_size], axis=2)
    both = both.reshape(rows, length, 2, -1, key_size)
    both = both / np.sqrt((both * both).sum(axis=-1, keepdims=True) + 1e-6)
    resets = np.diff(segments, axis=1, prepend=segments[:, :1]) != 0
    value = value.reshape(rows, length, heads, value_size)
    return recurrence(both[:, :, 0] / key_size**0.5, both[:, :, 1], value, rate, log_decay, resets, memory)


def whole_inputs(length, earlier, key_size, value_size):
    random, channels = np.random.default_rng(0), 2 * KEY_HEADS * key_size + HEADS * value_size
    arrays = {name: array for name, array in inputs(length).items() if name in ("rate", "log_decay")} | {
        "inputs": random.standard_normal((2, earlier + length, channels), np.float32),
        "kernel": random.standard_normal((4, channels), np.float32),
        "memory": random.standard_normal((2, HEADS, key_size, value_size), np.float32),
    }
    return arrays, np.stack([np.ones(length), np.searchsorted([2, 3, 16], np.arange(length), "right") + 1])


# The kernel walks in stretches of 16 tokens and strips of up to 64 values, and convolves 512 channels at a time.
@pytest.mark.parametrize("sizes", [(1, 3, 6, 5), (32, 0, 16, 64), (37, 2, 35, 131)], ids=str)
def test_each_back_end_gives_the_recurrence_and_its_gradients(sizes):
    arrays, segments = whole_inputs(*sizes)
    expected = whole_op(**widened(arrays), segments=segments)
    probes = [np.random.default_rng(3).standard_normal(each.shape, np.float32) for each in expected]

    def probed(rule, arrays):
        results = rule(**arrays, segments=segments.astype(np.int32))
        return sum((each * probe).sum() for each, probe in zip(results, probes, strict=True)), results

    function = jax.grad(lambda arrays: probed(delta_rule, arrays), has_aux=True)
    found = list(on_each_back_end(function, arrays, KERNELS))
    assert_gradients(found[0][0], lambda arrays: probed(whole_op, arrays)[0], arrays)
    for gradients, results in found:
        jax.tree.map(assert_close, results, expected)
        jax.tree.map(assert_close, gradients, found[0][0])


def test_in_bfloat16_each_back_end_stays_near_the_recurrence():
    arrays, segments = whole_inputs(37, 0, 35, 70)
    arrays["inputs"] = arrays["inputs"].astype(jax.numpy.bfloat16)

    def summed(arrays):
        output = delta_rule(**arrays, segments=segments.astype(np.int32))[0]
        return output.astype(np.float32).sum(), output

    function = jax.grad(summed, has_aux=True)
    exact = jax.jit(function)(arrays | {"inputs": arrays["inputs"].astype(np.float32)})[0]
    for gradients, output in on_each_back_end(function, arrays, KERNELS):
        assert output.dtype == gradients["inputs"].dtype == jax.numpy.bfloat16
        assert_close(output, whole_op(**widened(arrays), segments=segments)[0], 2**-6)
        jax.tree.map(lambda found, expected: assert_close(found, expected, 2**-6), gradients, exact)


def one_example(weights, x):
    def project(name, x):
        return x @ weights[f"rule.{name}.weight"].T

    def unit(x):
        x = x.reshape(1, -1, KEY_HEADS, KEY)
        return x / np.sqrt((x * x).sum(axis=-1, keepdims=True) + 1e-6)

    channels = zip(project("in_proj_qkv", x).T, weights["rule.conv1d.weight"][:, 0], strict=True)
    mixed = np.array([np.convolve(channel, taps[::-1])[: len(x)] for channel, taps in channels]).T
    query, key, value = np.split(mixed * sigmoid(mixed), [KEY_HEADS * KEY, 2 * KEY_HEADS * KEY], axis=1)
    steps = np.logaddexp(0, project("in_proj_a", x) + weights["rule.dt_bias"])
    read, _ = recurrence(
        unit(query) / KEY**0.5,
        unit(key),
        value.reshape(1, -1, HEADS, VALUE),
        sigmoid(project("in_proj_b", x))[None],
        -np.exp(weights["rule.A_log"]) * steps[None],
        np.zeros((1, len(x)), bool),
        np.zeros((1, HEADS, KEY, VALUE)),
    )
    normed = read / np.sqrt((read * read).mean(axis=-1, keepdims=True) + 1e-3) * weights["rule.norm.weight"]
    gate = project("in_proj_z", x)
    return project("out_proj", normed.reshape(len(x), -1) * gate * sigmoid(gate))


def test_neither_memory_nor_convolution_crosses_between_examples():
    layer = GatedDelta("rule", 8, HEADS, KEY_HEADS, KEY, VALUE, taps=4, epsilon=1e-3)
    weights, lengths = random_weights(layer.params()), [5, 1, 2, CHUNK - 8, CHUNK + 3]
    segments = np.repeat(np.arange(1, 6, dtype=np.int32), lengths)[None]
    x = np.random.default_rng(4).standard_normal((sum(lengths), 8), np.float32)
    packed = jax.jit(lambda weights: layer(weights, x[None], Scope(0 * segments, segments)))(weights)
    apart = [one_example(widened(weights), part) for part in np.split(x, np.cumsum(lengths)[:-1])]
    assert_close(packed[0], np.concatenate(apart))
