import json
import os
import sys
from dataclasses import replace

import pytest

from benchmarks import decoding, finetune, profiling, targets, trainers, tuning
from benchmarks.peers import maxtext_trainer
from benchmarks.watch import Watched, watch
from tests import tiny

STEPS = [{"tokens": 100, "seconds": 50}, {"tokens": 100, "seconds": 2}, {"tokens": 200, "seconds": 4}]


def test_a_tokens_time_is_its_step_and_its_reference_pass_without_warm_up():
    reference = [{"tokens": 10, "seconds": 30}, {"tokens": 200, "seconds": 1}]
    side = tuning.measure(Watched(STEPS, 60, 2**30), {"loss": 1, "grad_norm": 1}, reference)
    assert side.tokens_per_second == pytest.approx(1 / (0.02 + 0.005))


def test_one_slow_step_does_not_count_against_a_trainer():
    assert Watched([*STEPS, {"tokens": 100, "seconds": 30}], 60, 2**30).tokens_per_second == 50


def test_a_trainer_that_need_not_save_is_ended_after_its_last_step(tmp_path):
    script = "import sys, time; from benchmarks.peers.job import StepLog; log = StepLog(sys.argv[1]); "
    script += "log.add(3); log.add(4); time.sleep(600)"
    run = watch([sys.executable, "-c", script, tmp_path / "run"], tmp_path / "run", {}, last_step=2)
    assert [step["tokens"] for step in run.steps] == [3, 4]


def test_trainers_with_different_gradients_fail_the_benchmark():
    ours = tuning.measure(Watched(STEPS, 60, 2**30), {"loss": 0.69, "grad_norm": 2.0}, [])
    (failure,) = tuning.disagreements(tuning.Comparison("dpo", "", ours, replace(ours, grad_norm=2.01)), 1e-3)
    assert "grad_norm is 2 in Headway and 2.01 in TRL" in failure


def test_a_profile_names_kernels_counts_a_loops_ops_once_and_waits_for_other_threads():
    program = """
  %ffi_call.1 = (f32[2]{0}, f32[]) custom-call(%a), custom_call_target="headway_linear"
  %add_fusion.7 = f32[2]{0} fusion(%a), kind=kLoop
  ROOT %while.2 = (s32[], f32[2]{0}) while(%tuple), condition=%c, body=%b
"""
    events = [(0, 20, "while.2"), (0, 3, "ffi_call.1"), (2.5, 3, "end: ffi_call.1"), (10, 14, "ffi_call.1")]
    events += [(3, 4, "add_fusion.7"), (7, 8, "end: add_fusion.7"), (0, 21, "ThunkExecutor::Execute")]
    events += [(9, 9.5, "add_fusion.7"), (15, 16, "end: add_fusion.7")]  # It waits for the second kernel.
    assert profiling.seconds_by_op(events, profiling.name_ops(program)) == {"linear": 7, "XLA: add": 8}


def test_maxtext_is_given_each_examples_own_targets():
    row = [{"input_ids": [5, 6, 7], "labels": [-100, -100, 7]}, {"input_ids": [8, 9], "labels": [-100, 9]}]
    batch = {name: rows[0].tolist() for name, rows in maxtext_trainer.pack([row], 6).items()}
    assert batch["inputs_position"] == [0, 1, 2, 0, 1, 0]
    assert batch["inputs_segmentation"] == [1, 1, 1, 2, 2, 0]
    assert (batch["targets"], batch["targets_segmentation"]) == ([0, 7, 0, 9, 0, 0], [0, 1, 0, 2, 0, 0])


@pytest.mark.parametrize(
    ("precision", "lead", "fails"),
    [("float32", 1e-4, True), ("bfloat16", 0.125, False), ("bfloat16", 2, True)],
)
def test_other_tokens_fail_the_decoding_benchmark_but_for_a_near_tie(
    precision, lead, fails, tmp_path, monkeypatch
):
    monkeypatch.setattr(decoding, "time_headway", lambda *_: [(1.0, [[5, 6]])] * 2)
    monkeypatch.setattr(decoding, "peer_python", lambda: sys.executable)
    monkeypatch.setattr(
        decoding, "run_module", lambda *_: [{"seconds": 3, "replies": [[5, 7]], "lead": lead}] * 2
    )
    words = [f"--model={tiny.write_llama(tmp_path / 'model')}", f"--precision={precision}"]
    report = decoding.benchmark(decoding.parse_arguments(words), tmp_path)
    assert (bool(report.failures), report.comparisons[0].ratio) == (fails, 3)


@pytest.mark.slow
def test_each_measure_gives_its_figures(tmp_path, monkeypatch, capsys):
    pytest.importorskip("trl")
    monkeypatch.setattr(trainers, "peer_python", lambda *_: sys.executable)
    monkeypatch.setattr(os, "environ", os.environ | {"JAX_NUM_CPU_DEVICES": "1"})
    monkeypatch.setattr(
        targets, "SMOL_135M", str(tiny.write_llama(tmp_path / "m", max_position_embeddings=8192))
    )
    for name in ("gemm_rates", "first_gemm_rates"):
        monkeypatch.setattr(finetune, name, lambda _: {"torch float32": 1e11})
    only = ["135m", "start", "pretraining", "commands", "profile"]
    assert targets.main(["--only", *only, "--precision=float32", "--steps=1", "--rows=1", "--json"]) == 0
    figures = json.loads(capsys.readouterr().out)["figures"]
    assert [each["name"] for each in figures if each["target"] and each["met"] is None] == [
        "The same in int8, against bfloat16"
    ]
    assert len(figures) == 14


@pytest.mark.slow
@pytest.mark.parametrize("recipe", tuning.MODELS)
def test_headway_and_trl_take_the_same_first_step(recipe, tmp_path, monkeypatch, capsys):
    pytest.importorskip("trl")
    monkeypatch.setattr(trainers, "peer_python", lambda *_: sys.executable)
    monkeypatch.setattr(os, "environ", os.environ | {"JAX_NUM_CPU_DEVICES": "1"})
    student = tiny.write_llama(tmp_path / "student", max_position_embeddings=1024)
    teacher = tiny.write_llama(tmp_path / "teacher", max_position_embeddings=1024, seed=1, hidden_size=64)
    options = [f"--model={student}", f"--teacher={teacher}", "--precision=float32", "--steps=2", "--rows=4"]
    assert tuning.main(["--only", recipe, *options, "--json"]) == 0
    (found,) = json.loads(capsys.readouterr().out)["comparisons"]
    assert found["headway"]["grad_norm"] == pytest.approx(found["trl"]["grad_norm"], rel=1e-4)
