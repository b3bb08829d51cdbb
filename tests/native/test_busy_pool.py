"""The kernels share XLA's thread pool, and must leave it fit for XLA's own work."""

import jax
import jax.numpy as jnp
import numpy as np

from headway import ops


def test_a_product_is_right_after_thousands_of_kernels_on_devices_that_fill_the_pool(kernels):
    """The pool is full where there are no more cores than devices."""
    devices, random = jax.device_count(), np.random.default_rng(0)
    left, right = (random.standard_normal((132 * devices, size), np.float32) for size in (8192, 576))

    def layer(_, x):
        for _ in range(2):
            x = ops.rms_norm(x, jnp.ones(576), epsilon=1e-6)
        return jax.lax.all_gather(x[:132], "devices", tiled=True)

    def on_device(left, right, layers):
        right = jax.lax.fori_loop(0, layers, layer, right)
        return jnp.einsum("tv,te->ve", left, right, precision="highest"), right

    with jax.set_mesh(jax.make_mesh((devices,), ("devices",), (jax.sharding.AxisType.Auto,))):
        mapped = jax.shard_map(on_device, in_specs=jax.P(), out_specs=jax.P("devices"), check_vma=False)
        # It runs for long enough to repay optimising.
        compiled = jax.jit(mapped).lower(left, right, 600).compile({"xla_backend_optimization_level": 2})
    assert "headway_norm" in compiled.as_text()
    # Which thread takes the product is left to chance.
    for _ in range(5):
        products, rights = jax.device_get(compiled(left, right, 600))
        expected = left.T.astype(np.float64) @ rights[: len(right)]
        assert np.abs(products.reshape(devices, -1, 576) - expected).max() < 1e-5 * np.abs(expected).max()
