"""A later run takes the compiled step from the cache, and never one that would compute something else."""

import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import fields, replace
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from jax.sharding import Mesh

from headway import assignment, models, native, ops
from headway.config import load
from headway.models import registry
from headway.training import compiled, program_keys, starting
from headway.training.blueprint import Blueprint
from headway.training.job import plan_job
from headway.training.own import Own
from tests import tiny
from tests.models.test_expert_families import DEEPSEEK, GPT_OSS, HYBRID
from tests.runs import Run, assert_same_bits


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HEADWAY_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache" / f"compiled-{os.geteuid()}"


@pytest.fixture
def plan(tmp_path):
    model = str(tiny.write_llama(tmp_path / "llama"))
    usual = {"model.source": model, "data.seq_len": 16, "train.batch_size": 4, "precision.compute": "float32"}
    return lambda changes={}: plan_job(load(None, (), usual | changes), lambda text: None)


@pytest.fixture
def as_a_command(monkeypatch):
    monkeypatch.setitem(program_keys.sys.modules, "__main__", SimpleNamespace(__file__="bin/headway"))
    monkeypatch.setattr(program_keys, "_STARTED", time.time())


def on_one_device(job):
    names = job.mesh.axis_names
    mesh = Mesh(np.array(jax.devices()[:1]).reshape([1] * len(names)), names)
    return replace(
        job, mesh=mesh, layout=replace(job.layout, mesh_sizes=dict.fromkeys(job.layout.mesh_sizes, 1))
    )


def shortcut(job, options=None):
    return program_keys.key_of_blueprint(Blueprint.of(job), options or {})


def step_of(job):
    with ThreadPoolExecutor(2) as background:
        return compiled.start_compiling(job, background, print).result()


def key_of_loss(job, loss):
    job = Own(loss).attach(job, None, print)
    with jax.set_mesh(job.mesh):
        traced = starting.trace_update(job)
        return program_keys.key_of_program(traced, traced.lower(), job.mesh, {})


def traces_as_a_command(run):
    with run.started(env=os.environ | {"JAX_LOG_COMPILES": "1", "JAX_NUM_CPU_DEVICES": "1"}) as process:
        printed = process.communicate()[1]
    assert process.returncode == 0, printed
    return "guarded" in printed


def test_a_second_command_does_not_trace_the_step_and_trains_the_same_bits(tmp_path):
    cold, warm = Run(tmp_path, "cold"), Run(tmp_path, "warm")
    assert traces_as_a_command(cold) and not traces_as_a_command(warm)
    assert_same_bits(warm.weights(), cold.weights())


@pytest.mark.slow
def test_a_second_command_with_another_step_trains_as_it_would_from_an_empty_cache(tmp_path, folder):
    after, alone = (Run(tmp_path, name, optimizer__weight_decay=0.5) for name in ("after", "alone"))
    assert traces_as_a_command(Run(tmp_path)) and traces_as_a_command(after)
    shutil.rmtree(folder)
    assert traces_as_a_command(alone)
    assert_same_bits(after.weights(), alone.weights())


def test_a_script_traces_and_loads_what_is_whole_and_private(plan, folder, monkeypatch, capsys):
    job, compilations, compile = on_one_device(plan()), [], compiled._Step._compile
    monkeypatch.setattr(compiled._Step, "_compile", lambda self: compilations.append(1) or compile(self))
    step_of(job), step_of(job)
    assert len(compilations) == 1
    (entry,) = folder.iterdir()
    entry.write_bytes(entry.read_bytes()[:-100])
    step_of(job), step_of(job)
    assert len(compilations) == 2
    folder.chmod(0o777)
    assert compiled._stores(job, print) == []
    assert f"others can write to {folder}" in capsys.readouterr().out


def test_a_program_is_known_by_every_value_that_a_loss_closes_over(plan):
    def weighted(weights):
        return lambda logits, target: -(jax.nn.log_softmax(logits) * weights)[target]

    def printing(logits, target):
        jax.debug.print("{}", target)
        return -logits[target]

    job = plan()
    weights = np.linspace(1, 2, job.model.vocab_size, dtype=np.float32)
    other = np.where(np.arange(len(weights)) == 100, np.nextafter(weights, np.float32(3)), weights)
    first, again, changed = (key_of_loss(job, weighted(it.copy())) for it in (weights, weights, other))
    assert first == again != changed and first is not None
    assert key_of_loss(job, printing) is None


def test_a_blueprint_is_known_by_each_of_its_fields(plan, as_a_command, tmp_path):
    changes = [
        {},
        {"model.source": str(tiny.write_llama(tmp_path / "other", rope_theta=7))},
        {"lora.rank": 2},
        {"lora.rank": 2, "lora.alpha": 5},
        {"train.freeze": ["embed_tokens"]},
        {"train.z_loss": 1e-4},
        {"train.z_loss": 2e-4},
        {"optimizer.weight_decay": 0.5},
        {"optimizer.epsilon": 1e-7},
        {"precision.compute": "bfloat16"},
        {"sharding.data": 2, "sharding.fsdp": 2},
        {"sharding.mode": "explicit"},
        {"train.remat": "full"},
        {"train.batch_size": 8},
        {"train.batch_size": 8, "train.microbatches": 2},
        {"train.on_bad_loss": "skip"},
        {"data.seq_len": 32},
    ]
    blueprints = [Blueprint.of(plan(it)) for it in changes]
    usual = blueprints[0]
    for name in {it.name for it in fields(Blueprint)} - {"optimizer"}:
        others = (getattr(it, name) for it in blueprints if getattr(it, name) != getattr(usual, name))
        if (changed := replace(usual, **{name: next(others)})) not in blueprints:
            blueprints.append(changed)
    keys = [program_keys.key_of_blueprint(it, {}) for it in blueprints]
    assert None not in keys and len(set(keys)) == len(keys)
    assert program_keys.key_of_blueprint(replace(usual, optimizer=lambda rate: None), {}) is None


def test_settings_that_leave_the_key_alone_leave_the_program_alone(plan, as_a_command):
    changes = {"optimizer.learning_rate": 0.5, "optimizer.schedule": "wsd", "optimizer.final_fraction": 0.3}
    jobs = plan(), plan(changes | {"train.steps": 7, "train.seed": 3, "train.out": "other"})
    with jax.set_mesh(jobs[0].mesh):
        usual, other = (starting.trace_update(job).lower().as_text() for job in jobs)
    assert usual == other
    assert shortcut(jobs[0]) == shortcut(jobs[1]) is not None


def test_a_blueprint_is_known_by_its_compiler_and_its_machine(plan, as_a_command, monkeypatch):
    job = plan()
    keys = [shortcut(job), shortcut(job, {"xla_flag": True})]
    with jax.default_matmul_precision("bfloat16"):
        keys.append(shortcut(job))
    for name in ("XLA_FLAGS", "LIBTPU_INIT_ARGS", "JAX_PALLAS_USE_MOSAIC_GPU"):
        monkeypatch.setenv(name, f"{os.environ.get(name, '')} --more")
        keys.append(shortcut(job))
    for owner, name in [(native, "instruction_set"), (program_keys, "_processor")]:
        monkeypatch.setattr(owner, name, lambda: "another")
        keys.append(shortcut(job))
    monkeypatch.setattr(program_keys, "_distributions", lambda pattern: ["optax-9.dist-info"])
    keys.append(shortcut(job))
    assert None not in keys and len(set(keys)) == len(keys)


def test_models_of_every_kind_start_without_tracing(plan, as_a_command):
    configs = DEEPSEEK, GPT_OSS, HYBRID, tiny.GPT2, tiny.LONG_ROPE_PHI3, tiny.MULTIMODAL_GEMMA3
    job = plan()
    keys = {shortcut(replace(job, model=models.describe(config, "config"))) for config in configs}
    assert len(keys - {None}) == len(configs)


def test_a_job_has_a_key_only_while_all_its_code_is_known(plan, as_a_command, tmp_path, monkeypatch):
    job, source = plan(), tmp_path / "package" / "module.py"
    source.parent.mkdir()
    monkeypatch.setattr(program_keys, "headway", SimpleNamespace(__path__=[str(source.parent)]))
    keys = []
    for text in ("0.8", "0.9"):
        source.write_text(text)
        os.utime(source, (0, 0))
        for started in (source.stat().st_ctime - 1e-3, source.stat().st_ctime + 1):
            monkeypatch.setattr(program_keys, "_STARTED", started)
            keys.append(shortcut(job))
    assert keys[0::2] == [None, None] and len({None, *keys[1::2]}) == 3
    with monkeypatch.context() as patch:
        patch.setattr(registry, "_registered", {"mine": "headway_outside_0.mine"})
        assert shortcut(job) is None
    monkeypatch.setitem(program_keys.sys.modules, "__main__", SimpleNamespace(__file__="script.py"))
    assert shortcut(job) is None


def test_a_step_whose_kernel_failed_its_trial_is_traced_again(plan, as_a_command, folder, monkeypatch):
    def trace_and_fail(job, trace=starting.trace_update):
        monkeypatch.setattr(ops, "backends", lambda dtype: {"attention": "what took over"})
        return trace(job)

    job = on_one_device(plan())
    key = shortcut(job)
    monkeypatch.setattr(starting, "trace_update", trace_and_fail)
    step_of(job)
    (entry,) = folder.iterdir()
    assert key not in (None, entry.stem)


@pytest.mark.parametrize(
    ("axes", "is_kept"), [({"fsdp": 2, "tensor": 2}, False), ({"data": 2, "fsdp": 2}, True)]
)
def test_a_cpu_step_with_collectives_is_kept_only_for_restarts(plan, axes, is_kept, monkeypatch):
    job = plan({f"sharding.{axis}": size for axis, size in axes.items()})
    assert compiled._stores(job, print) == []
    monkeypatch.setattr(assignment, "current", lambda: SimpleNamespace(compiled="run", secret="ours"))
    assert [store.secret for store in compiled._stores(job, print)] == ["ours"] * is_kept
