import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from headway import cli, hub, models, native
from headway.rundir import Outcome

HEAVY = {
    "jax",
    "torch",
    "transformers",
    "huggingface_hub",
    "pydantic",
    "pyarrow",
    "fsspec",
    "jinja2",
    "asyncio",
}
RELEASED = str(Path(__file__).parents[1] / "released" / "1" / "run")


def output_and_imports(*commands):
    program = (
        "import sys; from headway import cli\n"
        f"assert not any(map(cli.run, {commands!r}))\n"
        "print(*sys.modules, file=sys.stderr)"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout, set(done.stderr.split())


def test_help_imports_nothing_heavy():
    commands = [], ["train"], ["data", "check"], ["model", "verify"], ["goodput"]
    printed, imported = output_and_imports(*([*command, "--help"] for command in commands))
    assert all(command in printed for command in ("train", "eval", "generate", "export", "doctor"))
    assert not imported & {*HEAVY, "numpy", "markdown_it", "pygments.lexers", "headway.report"}


@pytest.mark.parametrize(("command", "unneeded"), [("status", {"numpy", "rich"}), ("goodput", {"rich"})])
def test_a_look_at_a_run_imports_nothing_heavy(command, unneeded):
    printed, imported = output_and_imports([command, RELEASED])
    assert "finished" in printed
    assert not imported & (HEAVY | unneeded)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["train", "--model", "m"], "Give --data FILE (or set data.train) and --out RUN"),
        (["train", "--modle", "m"], "--modle"),
        (["train", "absent.toml"], "absent.toml: the settings cannot be read"),
        (["train", "--data", "a.jsonl", "b.jsonl"], "Repeat --data for each file"),
        (["export", "run", "--to", "out", "--set", "data.chat_template=a"], "Only export.* applies"),
        (["eval", "m"], "Give --data FILE"),
        (["eval", "m", "--data", "a", "--limit", "3"], "--limit is an option of --generate"),
        (["eval", "m", "--data", "a", "--generate", "--predictions", __file__], "holds something else"),
        (["eval", "m", "--data", "a", "--generate", "--predictions", "absent/a"], "a folder that exists"),
        (["generate", "m", "--prompt", "a", "--max-tokens", "0"], "--max-tokens"),
        (["export", "absent", "--to", "out"], "absent is not a run folder"),
    ],
)
def test_a_wrong_command_gets_a_message_and_status_2(capsys, arguments, message):
    assert cli.run(arguments) == 2
    printed = capsys.readouterr()
    assert (printed.out, message in printed.err) == ("", True), printed.err


def test_doctor_names_the_devices_and_the_kernels(capsys):
    assert cli.run(["doctor", "--json"]) == 0
    findings = json.loads(capsys.readouterr().out)
    assert [device["platform"] for device in findings["devices"]] == ["cpu"] * 4
    assert findings["kernels"]["attention"].startswith("native-") == native.is_available()


def test_a_platform_that_is_absent_gets_a_message():
    program = (
        "from headway import cli\n"
        "print([cli.run(command.split()) for command in ('doctor', 'generate m --prompt a')])"
    )
    absent = os.environ | {"JAX_PLATFORMS": "rocm"}
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, env=absent)
    assert done.stdout.endswith("[1, 1]\n"), done.stderr
    assert "Fault: JAX cannot start" in done.stdout and "error: JAX cannot start" in done.stderr


def test_a_character_that_the_terminal_lacks_is_escaped(tmp_path):
    command = [sys.executable, "-m", "headway", "status", shutil.copytree(RELEASED, tmp_path / "café")]
    done = subprocess.run(command, env=os.environ | {"PYTHONIOENCODING": "ascii"}, capture_output=True)
    assert (done.returncode, rb"caf\xe9" in done.stdout) == (0, True), done.stderr


def test_json_output_holds_nothing_that_a_library_prints(capfd, monkeypatch):
    def train(*arguments, **options):
        os.write(1, b"[Gloo] Rank 0 is connected\n")
        return Outcome(1, 2.0, None, Path("run/model"))

    monkeypatch.setattr("headway.api.run_training", train)
    assert cli.run(["train", "--json"]) == 0
    assert json.loads(capfd.readouterr().out) == {
        "step": 1,
        "loss": 2.0,
        "eval_loss": None,
        "model": "run/model",
    }


def test_doctor_finds_a_cache_that_cannot_be_written(capsys, monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("HEADWAY_CACHE", str(tmp_path / "file" / "cache"))
    cli.run(["doctor"])
    assert "cannot be written" in capsys.readouterr().out


def test_the_data_commands_know_a_models_length_as_a_run_does(shared_data):
    sources = [hub.resolve(file) for file in sorted((shared_data / "configs").glob("*.json"))]
    declared = {source: length for source in sources if (length := hub.declared_positions(source))}
    assert any("text_config" in hub.read_config(source) for source in declared)
    for source, length in declared.items():
        assert models.describe(hub.read_config(source), source.name).max_length == length, source.name
