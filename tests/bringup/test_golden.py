import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

from headway import bringup
from headway.bringup.golden import carry_over
from tests import tiny
from tests.bringup.configs import config

GUIDE = Path(__file__).parents[2] / "docs" / "bring-up.md"
MISTRAL = config("mistral", num_hidden_layers=1, sliding_window=1024, rope_theta=50_000.0)
WITHOUT_TORCH = """
import sys
sys.modules["torch"] = None
from headway.cli import run
for extra in (["--golden", sys.argv[2]], []):
    print(run(["model", "verify", sys.argv[1], "--json", *extra]))
"""


@pytest.fixture(scope="module")
def shrunk(tmp_path_factory):
    pytest.importorskip("torch")
    folder = tiny.write_model(tmp_path_factory.mktemp("shrunk"), MISTRAL)
    assert bringup.verify(folder, save_golden=folder / "golden").passed
    return folder


def test_without_pytorch_golden_outputs_verify_and_nothing_else_does(shrunk):
    arguments = [sys.executable, "-c", WITHOUT_TORCH, shrunk, shrunk / "golden"]
    lines = subprocess.run(arguments, capture_output=True, text=True, check=True).stdout.splitlines()
    checked, status, alone, status_alone = map(json.loads, lines)
    assert (status, checked["passed"]) == (0, True)
    assert checked["max_kl"] <= 1e-6 and checked["checks"]["gradients"]["passed"]
    assert (status_alone, alone["passed"], alone["result"], alone["max_kl"]) == (
        1,
        False,
        "not verified",
        None,
    )
    assert "PyTorch is not installed" in alone["notes"][0]


@pytest.mark.parametrize("change", [{"rope_theta": 10_000.0}, {"sliding_window": 1025}])
def test_golden_outputs_do_not_vouch_for_another_config(change, shrunk, saved):
    verdict = bringup.verify(saved(MISTRAL | change), golden=shrunk / "golden")
    assert (verdict.passed, verdict.first_difference) == (False, "model.layers.0.self_attn")


def test_only_what_differs_from_the_full_config_is_carried_into_the_shrunk_one():
    full = {"gone": 1, "text_config": {"layers": 30, "base": 5}}
    small = {"gone": 1, "text_config": {"layers": 2, "base": 5, "pad": 0}}
    given = {"new": 2, "text_config": {"layers": 30, "base": 6}}
    assert carry_over(given, full, small) == {"new": 2, "text_config": {"layers": 2, "base": 6, "pad": 0}}


def test_a_model_too_new_for_transformers_is_verified_by_the_script_in_the_guide(
    tmp_path, command, monkeypatch
):
    pytest.importorskip("torch")
    from transformers import AutoModelForCausalLM

    makers_model = AutoModelForCausalLM.from_pretrained(tiny.write_llama(tmp_path / "theirs"))
    folder = tiny.write_llama(tmp_path / "model", model_type="brand_new")
    monkeypatch.chdir(tmp_path)
    assert command("new", folder, "--like", "llama")[0] == 0
    monkeypatch.setenv("HEADWAY_FAMILIES", "brand_new.py")

    status, output, _ = command("verify", folder)
    assert status == 1
    assert "not verified" in output and "does not know the model type 'brand_new'" in output

    (script,) = [
        code for code in re.findall(r"```python\n(.*?)```", GUIDE.read_text(), re.S) if "save_file" in code
    ]
    exec(script, {"model": makers_model})
    status, report, _ = command("verify", folder, "--golden", "golden.safetensors", "--json")
    assert (status, report["checks"]["layers"]["passed"], report["checks"]["gradients"]["passed"]) == (
        0,
        True,
        True,
    )


TOKENS, LOGITS = np.arange(5, 13), np.zeros((8, tiny.VOCAB_SIZE), np.float32)


@pytest.mark.parametrize(
    ("tensors", "version", "message"),
    [
        ({"tokens": TOKENS, "logits": LOGITS}, None, "holds no golden outputs"),
        ({"tokens": TOKENS, "logits": LOGITS}, "2", "is in golden format 2"),
        ({"tokens": TOKENS[None], "logits": LOGITS}, "1", "no batch axis"),
        ({"tokens": TOKENS}, "1", '"logits" as a matrix of 8 rows'),
        ({"tokens": TOKENS, "logits": LOGITS, "positions": TOKENS}, "1", "places among its 8 tokens"),
        ({"tokens": TOKENS, "logits": LOGITS, "outputs/x": LOGITS}, "1", "must start with output/"),
        ({"tokens": TOKENS, "logits": LOGITS, "weight/x": LOGITS}, "1", '"shrunk_config"'),
        ({"tokens": TOKENS + 1000, "logits": LOGITS}, "1", "of another model"),
    ],
)
def test_a_bad_golden_file_is_refused_by_name(tensors, version, message, tmp_path, command):
    save_file(tensors, tmp_path / "golden", version and {"headway_golden": version})
    status, _, errors = command(
        "verify", tiny.write_llama(tmp_path / "model"), "--golden", tmp_path / "golden"
    )
    assert status == 2
    assert message in errors and str(tmp_path / "golden") in errors


def test_golden_outputs_of_real_weights_need_those_weights(tmp_path, saved, command):
    save_file({"tokens": TOKENS, "logits": LOGITS}, tmp_path / "golden", {"headway_golden": "1"})
    status, _, errors = command("verify", saved(tiny.llama_config()), "--golden", tmp_path / "golden")
    assert status == 2 and "are of real weights" in errors


def test_saving_never_overwrites_another_kind_of_file(tmp_path, command):
    weights = tiny.write_llama(tmp_path) / "model.safetensors"
    before = weights.read_bytes()
    status, _, errors = command("verify", tmp_path, "--save-golden", weights)
    assert status == 2 and "is not a file of golden outputs" in errors
    assert weights.read_bytes() == before
