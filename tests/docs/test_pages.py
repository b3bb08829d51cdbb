"""Every block of the docs is checked. The slow tests run each page's commands and Python on tiny stand-ins."""

import io
import math
import os
import re
import shlex
import shutil
import sys
import tomllib
from pathlib import Path

import pytest

from headway import cli
from headway.config import loading
from headway.plan.sheets import read_hardware
from tests import chaos
from tests.docs.blocks import PAGES, ROOT, blocks, commands
from tests.docs.stand_ins import desk  # noqa: F401

pytestmark = pytest.mark.usefixtures("desk")

NOT_CODE = {"", "text", "csv", "json", "yaml", "dockerfile"}
# Those of a cluster are not run. tests/test_serving.py runs those of llama.cpp and Ollama.
OTHER_PROGRAMS = {"docker", "gcloud", "kubectl", "sbatch", "vllm"}
OTHER_PROGRAMS |= {"convert_hf_to_gguf.py", "llama-server", "ollama", "curl"}
OTHER_PROGRAMS |= {"source", "head"}
# The commands of Headway that are only parsed, and why.
NOT_RUN = {
    r"cluster\.engine=(?!.*--dry-run)|--hosts ([3-9]|\d\d)(?!.*--dry-run)| /|://": "needs a cluster's hosts or disks",
    r"--devices \d\d+ .*--compile": "compiles for a cluster, as tests/dryrun does",
    r"--serve": "lasts until Ctrl-C, and tests/report has it",
}
# The Python blocks that do not stand alone, by a piece of their text.
FRAGMENTS = (
    "standard.attention(",
    "made_by",
    "recorder.batches(loader)",
    "ops.adamw(",
    "load_dataset(",
    "notices",
    "trl.SFTTrainer",
)
# The stand-in for an earlier run is short, and its last step is its best.
EARLIER_STEPS = {
    "--from runs/chats:best": "--from runs/chats:best --set train.steps=20",
    "runs/chats:1000": "runs/chats:10",
    "train.steps=1200": "train.steps=20",
    "--step 200": "--step 2",
    "checkpoints/200": "checkpoints/2",
}


def parse(arguments):
    _, bound, _ = cli.app.parse_args(arguments, exit_on_error=False, print_error=False)
    given = bound.arguments
    files = [it for it in (given.get("file"), given.get("config")) if str(it).endswith(".toml")]
    hosts = {"cluster.hosts": given.get("hosts")}
    loading.load(Path(files[0]) if files else None, given.get("sets") or (), hosts)


def check(words):
    match words:
        case ["headway", *arguments]:
            parse(arguments)
        case ["make", target, *variables]:
            makefile = (ROOT / "Makefile").read_text()
            assert f"\n{target}:" in makefile
            assert all(f"$({it.partition('=')[0]})" in makefile for it in variables)
        case ["pip", "install", wanted]:
            extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
            assert wanted.startswith(".") and set(re.findall(r"[\w-]+", wanted)) <= set(extras)
        case ["python" | ".venv/bin/python", "-m", module, *arguments]:
            source = (ROOT / f"{module.replace('.', '/')}.py").read_text().replace("_", "-")
            assert not [it for it in arguments if it.startswith("--") and it[2:] not in source]
        case ["python" | ".venv/bin/python", script, *_]:
            assert (ROOT / script).is_file()
        case [program, *arguments]:
            assert program in OTHER_PROGRAMS, "a test must run this program, or OTHER_PROGRAMS must list it"
            for inner in re.findall(r"\bheadway .*", "\n".join(arguments)):
                check(shlex.split(inner))


def test_every_command_parses_and_every_setting_is_valid(subtests):
    for page in PAGES:
        with subtests.test(page):
            assert {kind for kind, _ in blocks(page)} <= {"sh", "python", "toml", *NOT_CODE}
            for text in blocks(page, "python"):
                compile(text, page, "exec")
            for text in blocks(page, "toml"):
                (file := Path("faq.toml")).write_text(text)
                read_hardware(file) if text.startswith("like =") else loading.load(file)
            for command in commands(page):
                check(command.words)


@pytest.mark.parametrize(
    "line",
    [
        "headway train --modle MODEL",
        "headway train --set train.stepz=1",
        "headway plan absent.toml",
        "sbatch --wrap 'headway data prepare web --shards 2'",
        "make absent",
        "pip install '.[absent]'",
        "python -m benchmarks.chaos --absent",
        "wget model",
    ],
)
def test_a_wrong_command_would_be_noticed(line):
    with pytest.raises((AssertionError, cli.CycloptsError, cli.HeadwayError)):
        check(shlex.split(line))


def runnable(page):
    for command in commands(page):
        if command.words[0] in ("headway", "head") and not any(re.search(it, str(command)) for it in NOT_RUN):
            yield command


def scripts(page):
    return [text for text in blocks(page, "python") if not any(piece in text for piece in FRAGMENTS)]


def on_earlier_runs(text):
    """Trains the runs that the text reads, unless the page has."""
    for name in re.findall(r"(?<!--out )\bruns/\w+(?![\w.-])", text):
        if not Path(name).exists():
            lora = ["--set=lora.rank=2"] * ("--adapter" in text)
            assert (
                cli.run(["train", "run.toml", f"--out={name}", "--set=data.eval=held-out.jsonl", *lora]) == 0
            )
    for written, stand_in in EARLIER_STEPS.items():
        text = text.replace(written, stand_in)
    return text


def run(words):
    match words:
        case ["head", count, source, ">", target]:
            Path(target).write_text("".join(Path(source).read_text().splitlines(True)[: -int(count)]))
        case ["headway", "supervise", "--out", out, *_]:
            path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
            with chaos.supervised(
                out, words[1:], os.environ | {"PATH": path, "JAX_NUM_CPU_DEVICES": "1"}
            ) as live:
                assert (live.finish(), live.causes()) == (0, []), live.printed()
        case ["headway", "train", *arguments]:
            if "--out" in arguments:  # Examples that name one folder are not one run.
                shutil.rmtree(arguments[arguments.index("--out") + 1], ignore_errors=True)
            assert cli.run(["train", *arguments, "--set=data.seq_len=64"]) == 0
        case ["headway", "model", "new", *_, "--to", folder]:
            assert cli.run(words[1:]) == 0
            shutil.copy(f"examples/{folder}/{folder}.py", folder)  # The edit that the page asks for.
        case _:
            assert cli.run(words[1:]) == 0


@pytest.fixture
def same_devices_afterwards():
    """`plan --compile` starts JAX again with more devices, on which later tests would round differently."""
    import jax.extend.backend

    count = jax.config.jax_num_cpu_devices
    yield
    if jax.config.jax_num_cpu_devices != count:
        jax.extend.backend.clear_backends()
        jax.config.update("jax_num_cpu_devices", count)


@pytest.mark.slow
@pytest.mark.usefixtures("same_devices_afterwards")
@pytest.mark.parametrize("page", [page for page in PAGES[1:] if any(runnable(page))])
def test_a_pages_commands_run(page, monkeypatch):
    for command in runnable(page):
        print(f"$ {command}")
        with monkeypatch.context() as patch:
            patch.setattr("sys.stdin", io.StringIO("Hello\n"))
            for name, value in command.variables.items():
                patch.setenv(name, value)
            is_program = command.words[1] == "supervise"
            run(command.words if is_program else shlex.split(on_earlier_runs(shlex.join(command.words))))


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES[1:] if scripts(page)])
def test_a_pages_python_runs(page):
    import jax

    names = {"jax": jax, "jnp": jax.numpy, "math": math}
    for text in scripts(page):
        if "headway.train(" in text:
            shutil.rmtree("runs", ignore_errors=True)
        exec(text if "headway.train(" in text else on_earlier_runs(text), names)
