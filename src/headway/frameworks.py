"""The packages that Headway rests on, and saying which of them a build for PyTorch alone lacks."""

from importlib.util import find_spec

from headway.errors import HeadwayError

JAX_PACKAGES = ("jax", "jaxlib", "optax", "orbax")
# Their versions are in a run's record, and in what `doctor` prints.
DISTRIBUTIONS = ("headway", "jax", "jaxlib", "optax", "orbax-checkpoint", "grain", "transformers")


def needs_jax(work: str, missing: str) -> HeadwayError:
    return HeadwayError(
        f"{work} needs JAX, but {missing} is not installed, as in a build with FRAMEWORK=pytorch. "
        "Install Headway again, with FRAMEWORK=all."
    )


def require_jax(work: str) -> None:
    """Imports nothing, so a supervisor may call it."""
    for package in JAX_PACKAGES:
        if not find_spec(package):
            raise needs_jax(work, package)
