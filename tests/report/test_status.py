import json
import os
import re
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

from headway import cli
from headway.report import tails
from tests.made_up_runs import START, append, metrics_line, write_record, write_run, write_worker

RELEASED = Path(__file__).parents[1] / "released" / "1" / "run"


@pytest.fixture
def status(capsys):
    def ask(*arguments):
        assert cli.run(["status", *map(str, arguments)]) == 0
        printed = capsys.readouterr().out
        return (
            json.loads(printed) if "--json" in arguments else [line.split() for line in printed.splitlines()]
        )

    return ask


def write_supervisor(run, **fields):
    worker = {"rank": 0, "host": "host-0", "pid": 7}
    usual = {"updated": time.time(), "controller": {"host": "far", "pid": 1}, "step": 3, "workers": [worker]}
    (run / "supervisor").mkdir()
    (run / "supervisor" / "status.json").write_text(json.dumps(usual | fields))


def test_a_finished_run_gives_its_last_figures(tmp_path, status):
    found = status(write_run(tmp_path), "--json")
    assert (found["state"], found["step"], found["workers"], found["error"]) == ("finished", 13, [], None)
    assert (found["loss"], found["eval_loss"], found["tokens_per_second"], found["mfu"]) == (
        8 / 13,
        0.75,
        50,
        0.25,
    )


def test_a_released_run_is_read(status):
    last = json.loads((RELEASED / "metrics.jsonl").read_text().splitlines()[-1])
    found = status(RELEASED, "--json")
    assert (found["step"], found["loss"], found["workers"]) == (last["step"], last["loss"], [])


@pytest.mark.parametrize(
    ("end", "state"),
    [("finished", "finished"), ("interrupted", "stopped"), ("failed", "failed"), (None, "died")],
)
def test_events_alone_tell_how_the_last_attempt_ended(tmp_path, status, end, state):
    for rank in (0, 1):
        write_worker(tmp_path, 0, range(1, 9), rank=rank, end=None)
    write_worker(tmp_path, 100, range(3, 6), end=end)
    found = status(tmp_path, "--json")
    assert (found["state"], found["step"], found["workers"]) == (state, 5, [])


def test_a_real_process_is_running_until_it_is_killed(tmp_path, status):
    program = (
        "import sys; from headway.events import Recorder\n"
        "recorder = Recorder(sys.argv[1], 0)\n"
        "with recorder.step(4): pass\n"
        "with recorder.phase('evaluation'): recorder.flush(60); print(flush=True); input()"
    )
    command = [sys.executable, "-c", program, tmp_path / "events"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        found = status(tmp_path, "--json")
        process.kill()
        os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)  # It stays a zombie.
        assert status(tmp_path, "--json")["state"] == "died"
    assert (found["state"], found["step"], found["phase"]) == ("running", 4, "evaluation")
    assert found["workers"] == [{"rank": 0, "host": socket.gethostname(), "pid": process.pid}]


def test_a_pid_that_another_process_has_taken_is_no_worker(tmp_path, status):
    write_worker(tmp_path, 0, [1], host=socket.gethostname(), pid=os.getpid(), end=None)
    assert status(tmp_path, "--json")["state"] == "died"


@pytest.mark.parametrize(
    ("updated", "state", "workers"),
    [(time.time() + 3600, "recovering", 1), (START + 50, "died", 0), (START - 50, "finished", 0)],
    ids=["alive", "silent", "before a start without one"],
)
def test_a_supervisor_speaks_for_its_run(tmp_path, status, updated, state, workers):
    write_worker(tmp_path, 0, range(1, 4))
    write_supervisor(tmp_path, state="recovering", updated=updated)
    found = status(tmp_path, "--json")
    assert (found["state"], found["step"], len(found["workers"])) == (state, 3, workers)


def test_a_refused_start_does_not_undo_a_finished_run(tmp_path, status):
    write_worker(write_run(tmp_path), 100, [], end="failed", error="it cannot resume")
    assert status(tmp_path, "--json")["state"] == "finished"


def test_several_runs_show_only_the_settings_that_differ_beside_their_losses(tmp_path, status):
    runs = [
        write_run(tmp_path / name / "run", scale=scale, optimizer={"learning_rate": scale / 10, "beta1": 0.9})
        for name, scale in (("a", 1), ("b", 2))
    ]
    rows = status(*runs)
    assert rows[0] == ["run", "a/run", "b/run"] and ["loss", "0.6154", "1.2308"] in rows
    assert rows[-2:] == [[], ["optimizer.learning_rate", "0.1", "0.2"]]
    assert [each["eval_loss"] for each in status(*runs, "--json")] == [0.75, 1.5]


def test_watching_prints_each_change_and_ends_with_the_run(tmp_path, capsys, monkeypatch):
    write_record(tmp_path, 2)
    write_worker(tmp_path, time.time() + 3600 - START, [1], end=None)
    changes = [
        lambda: None,
        lambda: append(tmp_path / "metrics.jsonl", metrics_line(2)),
        lambda: write_worker(tmp_path, time.time() + 7200 - START, [], end="interrupted"),
    ]
    monkeypatch.setattr("headway.cli.status.time.sleep", lambda _: changes.pop(0)())
    assert cli.run(["status", str(tmp_path), "--watch", "--json"]) == 0
    lines = map(json.loads, capsys.readouterr().out.splitlines())
    assert [(line["state"], line["step"]) for line in lines] == [
        ("running", 1),
        ("running", 2),
        ("stopped", 2),
    ]


def test_an_error_cannot_move_the_cursor(tmp_path, status):
    write_worker(tmp_path, 0, [1], end="failed", error="\x1b[2Jgone")
    assert ["error", "?[2Jgone"] in status(tmp_path)


@pytest.mark.parametrize("block", [1, 7, 65_536])
def test_records_come_newest_first_whatever_the_block(tmp_path, monkeypatch, block):
    monkeypatch.setattr(tails, "BLOCK_BYTES", block)
    (file := tmp_path / "log").write_bytes(b'\xef\xbb\xbf{"a": 1}\r\n\n{"b": 2}\n[]\n{"a": 3}\n{"a": ')
    assert list(tails.records_from_the_end(file)) == [{"a": 3}, {"b": 2}, {"a": 1}]
    assert list(tails.records_from_the_end(file, b'"a"')) == [{"a": 3}, {"a": 1}]


def test_status_imports_nothing_slow(tmp_path):
    program = (
        "import sys; from headway import cli; cli.run(['status', sys.argv[1]])\n"
        "sys.exit(', '.join({'jax', 'numpy', 'pydantic', 'pyarrow', 'rich'} & set(sys.modules)) or 0)"
    )
    done = subprocess.run(
        [sys.executable, "-c", program, write_run(tmp_path)], capture_output=True, text=True
    )
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.parametrize("name", [".", "absent", "x" * 300])
def test_what_is_no_run_gets_a_message(tmp_path, capsys, name):
    assert cli.run(["status", str(tmp_path / name)]) == 2
    assert "is not a run" in capsys.readouterr().err


def test_a_programs_own_metrics_may_hold_anything(tmp_path, status):
    write_worker(tmp_path, 0, [1, 2])
    own = [{"step": 2, "loss": 3.5, "seconds": None, "tokens": "many"}, {"eval_loss": 1}, {"step": "last"}]
    append(tmp_path / "metrics.jsonl", {"step": 1, "seconds": 1, "mfu": float("nan")}, *own)
    found = status(tmp_path, "--json")
    assert [found[key] for key in ("step", "loss", "eval_loss", "mfu")] == [2, 3.5, None, None]
    assert cli.run(["report", str(tmp_path)]) == 0


def test_the_folder_that_a_recorder_wrote_to_is_a_run(tmp_path, status):
    write_worker(tmp_path, 0, [1, 2])
    found = status(tmp_path / "events", "--json")
    assert (found["state"], found["step"]) == ("finished", 2)


@pytest.mark.parametrize("start", [{"rank": 0}, {"role": "supervisor"}])
def test_a_later_version_of_the_events_is_refused(tmp_path, capsys, start):
    append(
        write_run(tmp_path) / "events" / "new.jsonl",
        {"version": 2, "timestamp": START + 100, "event": "job_start", **start},
    )
    for command in ("status", "goodput", "report"):
        assert cli.run([command, str(tmp_path)]) == 2
        assert re.search(r"new\.jsonl .*version 2", capsys.readouterr().err)


def test_lines_that_are_no_events_or_figures_are_passed_over(tmp_path, status):
    write_worker(tmp_path, 0, [1, 2], rank="first")
    write_worker(tmp_path, 0, [1, 2], rank=1)
    for log in (tmp_path / "events").iterdir():
        append(log, {"event": "heartbeat", "timestamp": "noon"}, {"note": "added by hand"})
    append(tmp_path / "metrics.jsonl", metrics_line(2, tokens=10**400))
    with (tmp_path / "metrics.jsonl").open("a") as file:
        print("[" * 100_000, file=file)
    found = status(tmp_path, "--json")
    assert [found[key] for key in ("state", "step", "loss", "updated")] == ["finished", 2, 4, START + 8]


def test_a_token_in_place_of_a_user_name_is_not_shown(tmp_path, status):
    data = {"train": "https://hunter2@example.com/a@2.jsonl", "eval": "hf://datasets/team/chats@main/a.jsonl"}
    settings = status(write_run(tmp_path, data=data), "--json")["settings"]
    assert (settings["data.train"], settings["data.eval"]) == (
        "https://…@example.com/a@2.jsonl",
        data["eval"],
    )
