"""What every test shares: four CPU devices, a quick compiler, private caches and seeded property tests."""

import gc
import os
import shutil
import sys
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings

from tests.compiler import compile_quickly

compile_quickly()
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "4")
# The idle threads of PyTorch and NumPy would spin on the cores that other tests run on.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")
os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
# TRL would report each trainer that a test makes to the Hub.
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
CACHE = os.environ["HEADWAY_CACHE"] = tempfile.mkdtemp(prefix="headway-tests-")

settings.register_profile("quick", max_examples=40, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")


def pytest_collection_finish():
    if "torch" in sys.modules and "jax" in sys.modules:
        from headway.bringup.reference import settle_mkl

        settle_mkl()
    # Tracing sets off many collections, and each full one would walk all of PyTorch and transformers.
    gc.freeze()


def pytest_unconfigure():
    shutil.rmtree(CACHE, ignore_errors=True)


@pytest.fixture(scope="session")
def shared_data():
    """The public data sets, templates and configs, where they lie beside the checkout."""
    folder = Path(__file__).resolve().parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("../shared/data is absent")
    return folder
