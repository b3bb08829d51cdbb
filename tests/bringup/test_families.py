import importlib
import json

import pytest

from headway import bringup, models
from headway.bringup.shrinking import shrink
from tests.bringup.configs import CONFIGS

ALL_CHECKS = ["sizes", "layers", "logits", "gradients", "packing", "decoding", "export"]


def assert_verified(path):
    verdict = bringup.verify(path)
    checks = {check.name: check for check in verdict.checks}
    assert verdict.passed, (path.name, [it.detail for it in verdict.checks if not it.passed], verdict.notes)
    assert [name for name, check in checks.items() if check.passed] == ALL_CHECKS
    assert verdict.shrunk and not verdict.notes
    assert verdict.max_kl <= 1e-6
    assert checks["gradients"].figures["max_error"] <= 1e-4
    return verdict


def transformers_count(config):
    torch, transformers = pytest.importorskip("torch"), importlib.import_module("transformers")
    fields = {key: value for key, value in config.items() if key not in ("quantization_config", "auto_map")}
    text = transformers.AutoConfig.for_model(**fields).get_text_config()
    with torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(text).num_parameters()


def test_every_family_has_a_config_here():
    assert {module.rpartition(".")[2] for module in models.known_families().values()} == set(CONFIGS)


@pytest.mark.parametrize("family", CONFIGS)
def test_a_shrunk_family_computes_what_transformers_does(family, saved):
    pytest.importorskip("torch")
    assert assert_verified(saved(CONFIGS[family])).family == family


@pytest.mark.parametrize("family", CONFIGS)
def test_inspect_counts_the_text_model_as_transformers_does(family, saved):
    report = bringup.inspect(saved(CONFIGS[family]))
    assert (report["supported"], report["family"], report["missing"]) == (True, family, [])
    assert report["parameters"] == transformers_count(json.loads(json.dumps(CONFIGS[family])))


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        *((family, {}) for family in CONFIGS),
        ("gpt_oss", {"rope_scaling": None}),
        ("gpt_oss", {"rope_scaling": None, "rope_parameters": None}),
        ("gemma4", {"rope_parameters": None}),
        ("olmo3", {"layer_types": None}),
        ("mistral", {"model_type": "ministral", "layer_types": ["sliding_attention", "full_attention"]}),
    ],
)
def test_a_config_means_the_same_once_transformers_has_filled_in_its_defaults(family, changes):
    import transformers

    config = CONFIGS[family] | changes
    parsed = transformers.AutoConfig.for_model(**json.loads(json.dumps(config)))
    filled = json.loads(parsed.to_json_string(use_diff=False))
    assert models.describe(config, "given") == models.describe(filled, "filled in")


@pytest.mark.parametrize(
    ("family", "count", "shrunk"), [("mixtral", 4, 4), ("mixtral", 64, 16), ("gpt_oss", 8, 8)]
)
def test_any_count_of_experts_can_be_shrunk(family, count, shrunk):
    small = models.describe(shrink(CONFIGS[family] | {"num_local_experts": count}, "given"), "shrunk")
    assert {param.shape[1] for param in small.params.values() if "expert" in param.axes} == {shrunk}


def test_published_configs_are_supported_and_counted_as_transformers_does(shared_data):
    for path in sorted((shared_data / "configs").glob("*.json")):
        report = bringup.inspect(path)
        assert report["supported"], (path.name, report["missing"])
        assert report["parameters"] == transformers_count(json.loads(path.read_text())), path.name


def test_published_configs_shrink_with_every_kind_of_block(shared_data):
    for path in sorted((shared_data / "configs").glob("*.json")):
        config = json.loads(path.read_text())
        full, small = (models.describe(each, path.name) for each in (config, shrink(config, path.name)))
        assert len(set(small.blocks)) == len(set(full.blocks)), path.name
        assert sum(param.size for param in small.params.values()) < 10_000_000, path.name


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_published_configs_pass_when_shrunk(shared_data):
    pytest.importorskip("torch")
    for path in sorted((shared_data / "configs").glob("*.json")):
        checks = assert_verified(path).checks
        print(
            path.stem,
            *(f"{it.name} {value:.1e}" for it in checks[1:4] for value in [*it.figures.values()][:1]),
        )


@pytest.mark.hub
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("HuggingFaceTB/SmolLM2-135M-Instruct", ["--length=48"]),
        pytest.param("HuggingFaceTB/SmolLM2-135M-Instruct", [], marks=pytest.mark.slow),
        pytest.param("HuggingFaceTB/SmolLM2-360M-Instruct", [], marks=pytest.mark.slow),
        pytest.param("openai-community/gpt2", [], marks=pytest.mark.slow),
    ],
)
def test_real_weights_pass(name, options, command):
    pytest.importorskip("torch")
    status, report, _ = command("verify", name, "--json", *options)
    assert (status, report["shrunk"], report["first_difference"]) == (0, False, None), report
    assert report["max_kl"] <= 1e-6
    assert [name for name, check in report["checks"].items() if check["passed"]] == ALL_CHECKS[1:]
