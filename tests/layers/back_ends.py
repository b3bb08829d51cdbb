import jax
import numpy as np

from headway import native, ops


def on_each_back_end(function, arrays, kernels):
    """The reference's results, then those of each build of these kernels, whose bits no number of threads changes."""
    with ops.reference_only():
        yield jax.jit(function)(arrays)
    if native.is_available():
        lowered = jax.jit(function).lower(arrays)
        assert all(f"@headway_{kernel}(" in lowered.as_text() for kernel in kernels)
        program = lowered.compile()
        for instructions in native.instruction_sets():
            results = []
            for threads in (1, 3):
                with native.forced(instructions=instructions, threads=threads):
                    results.append(jax.device_get(program(arrays)))
            jax.tree.map(np.testing.assert_array_equal, *results)
            yield results[0]
