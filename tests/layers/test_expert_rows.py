import jax
import jax.numpy as jnp
import numpy as np
import pytest

from headway.ops.experts import gated_rows, sum_rows, take_rows
from tests.layers.back_ends import on_each_back_end
from tests.layers.float64 import assert_close, sigmoid, widened

TOLERANCES = {"float32": 1e-5, "bfloat16": 2**-8}
ROWS = 900  # Enough for several tasks.


def normal(seed, shape, dtype):
    return np.random.default_rng(seed).standard_normal(shape).astype(jnp.dtype(dtype))


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("width", [1, 83])
def test_rows_are_taken_and_summed_and_a_place_outside_them_adds_nothing(width, dtype):
    x = normal(0, (50, width), dtype)
    places = np.random.default_rng(1).integers(-20, 70, (ROWS, 3), np.int32)
    inside = (places >= 0) & (places < len(x))
    expected = (np.float64(x)[places % len(x)] * inside[..., None]).sum(axis=1)

    def both(x):
        return take_rows(x, places[:, 0] % len(x)), sum_rows(x, places)

    for taken, summed in on_each_back_end(both, x, ["sum_rows"]):
        np.testing.assert_array_equal(taken, x[places[:, 0] % len(x)])
        assert summed.dtype == dtype
        assert_close(summed, expected, TOLERANCES[dtype])


@pytest.mark.parametrize("dtype", TOLERANCES)
def test_the_gate_with_shares_and_its_gradients(dtype):
    arrays = {"gate": normal(0, (ROWS, 83), dtype), "up": normal(1, (ROWS, 83), dtype)}
    arrays["shares"], d_y = normal(2, (ROWS, 1), "float32"), normal(3, (ROWS, 83), dtype)
    gate, up, shares = widened(arrays).values()
    opening, back = sigmoid(gate), np.float64(d_y)
    gradients = {
        "gate": back * shares * up * opening * (1 + gate * (1 - opening)),
        "up": back * shares * gate * opening,
        "shares": (back * gate * opening * up).sum(axis=1, keepdims=True),
    }

    def both(arrays):
        y, backward = jax.vjp(lambda arrays: gated_rows("silu", **arrays), arrays)
        return y, *backward(d_y)

    for y, found in on_each_back_end(both, arrays, ["gated_rows", "gated_rows_gradient"]):
        assert_close(y, gate * opening * up * shares, TOLERANCES[dtype])
        for name, expected in gradients.items():
            assert found[name].dtype == arrays[name].dtype
            assert_close(found[name], expected, TOLERANCES[found[name].dtype.name], name)
