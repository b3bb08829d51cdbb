"""A small model loads while its data opens, and nothing but the time shows it."""

import gc
import subprocess
import sys
import threading
import weakref

import pytest

import headway
from headway.training import preparing, starting
from tests.runs import Run, assert_same_bits

pytestmark = pytest.mark.usefixtures("compiled_once")


@pytest.fixture
def loads(monkeypatch):
    """Of each load ahead that has ended: its thread, and a weak reference to one of its weights."""
    ended = []

    def load_ahead(job):
        fixed, state = starting.load_ahead(job)
        ended.append((threading.current_thread(), weakref.ref(next(iter(state.trainable.values())))))
        return fixed, state

    monkeypatch.setattr(preparing, "load_ahead", load_ahead)
    return ended


@pytest.mark.parametrize(
    "settings", [{}, pytest.param({"lora__rank": 2}, marks=pytest.mark.slow)], ids=["full", "lora"]
)
def test_a_model_that_loads_ahead_trains_to_the_same_bits(tmp_path, loads, monkeypatch, settings):
    ahead, after = (Run(tmp_path, name, **settings) for name in ("ahead", "after"))
    assert ahead.train() == 0
    monkeypatch.setattr(starting, "MOST_LOADED_AHEAD", 0)
    assert after.train() == 0
    ((thread, _),) = loads
    assert thread is not threading.current_thread()
    assert_same_bits(ahead.weights(), after.weights())


def test_a_fault_in_weights_that_load_ahead_is_told_in_one_message(tmp_path, capsys):
    run = Run(tmp_path)
    weights = run.model / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    assert run.train() == 2
    told = capsys.readouterr().err
    assert told.splitlines()[-1].startswith(f"error: {weights}") and "Traceback" not in told
    assert not run.out.exists()


def test_a_refusal_of_the_data_keeps_no_weights_and_leaves_python_as_it_was(tmp_path, loads):
    run, before = Run(tmp_path), (gc.get_threshold(), sys.getswitchinterval())
    run.data.write_text("")
    settings = {key.replace("__", "."): value for key, value in run.settings.items()}
    settings |= {"model.source": str(run.model), "data.train": str(run.data), "train.out": str(run.out)}
    others = set(threading.enumerate())
    with pytest.raises(headway.InputError, match=run.data.name) as refusal:
        headway.train(settings)
    for thread in set(threading.enumerate()) - others:
        if thread.name.startswith("ThreadPoolExecutor"):
            thread.join(120)
    gc.collect()
    ((_, weight),) = loads
    assert refusal.tb is not None and weight() is None
    assert (gc.get_threshold(), sys.getswitchinterval()) == before


def test_what_is_imported_beside_the_tracing_adds_no_effect_to_the_sets_that_it_iterates():
    script = """
import headway.training.run
from jax._src.effects import EffectTypeSet

EffectTypeSet.add_type = lambda _, effect: print(effect)
import grain, headway.checkpoint.ocdbt, transformers.tokenization_utils_base
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == ""
