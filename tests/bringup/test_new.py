import ast
import json
import runpy
from pathlib import Path

import pytest

from headway import bringup, models
from tests import tiny
from tests.bringup.configs import CONFIGS, config

ROOT = Path(__file__).parents[2]
SMOLLM3 = ROOT / "examples" / "smollm3"


def run_written_test(path):
    runpy.run_path(str(path))["test_the_shrunk_model_matches_transformers"]()


def test_the_files_that_new_writes_run_as_written(tmp_path, saved, command):
    pytest.importorskip("torch")
    # transformers has this type, and it computes what Mistral does.
    path = saved(config("ministral", num_hidden_layers=1, head_dim=16, sliding_window=512))
    status, report, _ = command("new", path, "--to", tmp_path / "family", "--like", "mistral", "--json")
    assert (status, report["missing"]) == (0, [])
    run_written_test(tmp_path / "family" / "test_ministral.py")
    assert bringup.inspect(path)["family"] == "ministral"


def test_the_written_test_fails_until_the_listed_fields_are_accounted_for(tmp_path, command):
    assert command("new", SMOLLM3 / "smollm3.json", "--to", tmp_path)[0] == 0
    assert "# TODO: no_rope_layers is" in (tmp_path / "smollm3.py").read_text()
    with pytest.raises(models.UnsupportedModel, match="no_rope_layers"):
        run_written_test(tmp_path / "test_smollm3.py")


@pytest.mark.parametrize("family", CONFIGS)
def test_a_copy_of_any_family_describes_the_same_model(family, tmp_path, saved, command):
    fields = CONFIGS[family]
    built_in = models.describe(fields, "built in")
    assert command("new", saved(fields), "--to", tmp_path / "family")[0] == 0
    models.register(tmp_path / "family" / f"{fields['model_type']}.py")
    assert "outside" in models.known_families()[fields["model_type"]]
    assert models.describe(fields, "copied").params == built_in.params


def test_the_smollm3_example_passes_its_own_test():
    pytest.importorskip("torch")
    run_written_test(SMOLLM3 / "test_smollm3.py")


def test_the_smollm3_example_honours_the_fields_that_the_published_model_leaves_off(saved):
    pytest.importorskip("torch")
    models.register(SMOLLM3 / "smollm3.py")
    options = {"use_sliding_window": True, "sliding_window": 64, "attention_bias": True, "mlp_bias": True}
    assert bringup.verify(
        saved(config("smollm3", no_rope_layer_interval=2, pad_token_id=0, **options))
    ).passed


def test_new_overwrites_nothing(tmp_path, saved, command):
    (tmp_path / "test_novel.py").write_text("mine")
    status, _, errors = command("new", saved(tiny.llama_config(model_type="novel")), "--to", tmp_path)
    assert status == 2 and "test_novel.py exists already" in errors
    assert (tmp_path / "test_novel.py").read_text() == "mine" and not (tmp_path / "novel.py").exists()


def test_a_config_cannot_put_code_or_a_path_into_what_is_written(tmp_path, saved, command):
    status, _, errors = command("new", saved(tiny.llama_config(model_type="../up")), "--to", tmp_path / "a")
    assert status == 2 and "model_type" in errors

    fields = tiny.llama_config(model_type="novel", **{"x\rraise SystemExit\nraise SystemExit": 1})
    assert command("new", saved(fields), "--to", tmp_path / "b")[0] == 0
    tree = ast.parse((tmp_path / "b" / "novel.py").read_text())
    assert not any(isinstance(node, ast.Raise) for node in tree.body)
    assert json.loads((tmp_path / "b" / "novel.json").read_text()) == fields


def test_the_table_of_supported_models_is_current():
    script = runpy.run_path(str(ROOT / "scripts" / "supported_models.py"))
    assert script["PAGE"].read_text() == script["render"](), "run scripts/supported_models.py"
