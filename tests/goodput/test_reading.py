"""The cache, released logs, and runs that recorded nothing."""

import json
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import pytest

from headway import InputError, goodput, tfrecords
from headway.goodput import logs, parsing
from tests.goodput.logs import EPOCH, Process, spent, write_lines


@pytest.fixture
def parsed(monkeypatch):
    """The sizes of the blocks that were parsed."""
    sizes, parse = [], parsing.Parser.parse
    monkeypatch.setattr(
        parsing.Parser, "parse", lambda self, text: sizes.append(len(text)) or parse(self, text)
    )
    return sizes


def test_a_repeated_query_reads_only_new_events(tmp_path, parsed):
    process = Process(tmp_path, 0).steps(1, *[1] * 300, loading=0.5).begin("step", step=301)
    goodput.read(tmp_path)
    before = process.path.stat().st_size
    assert sum(parsed) == before
    process.wait(1).finish("step", step=301).steps(299, 1, 1, 1).end()
    parsed.clear()
    account = goodput.read(tmp_path).account()
    assert sum(parsed) == process.path.stat().st_size - before
    assert spent(account) == {"productive": 301, "data_loading": 150, "lost_progress": 3}


def test_the_cache_never_changes_an_answer(tmp_path):
    process = Process(tmp_path, 0).steps(1, *[1] * 500)
    goodput.read(tmp_path)
    process.wait(-100.25).say("pause", seconds=0.5)
    assert spent(goodput.read(tmp_path).account())["hang"] == 0.5
    cache = logs._cache_file(process.path)
    cache.write_bytes(cache.read_bytes()[:-500])
    assert spent(goodput.read(tmp_path).account())["hang"] == 0.5
    process.path.unlink()
    Process(tmp_path, 0).steps(1, *[2] * 600)
    assert spent(goodput.read(tmp_path).account()) == {"productive": 1200}


def test_a_log_cached_at_any_byte_reads_as_one_that_never_was(tmp_path, monkeypatch):
    process = Process(tmp_path, 0).phase("init", 2).steps(1, 1, 1, 3, loading=0.5).phase("checkpoint_save", 2)
    text = process.steps(3, 1, 1, 1).phase("export", 1).end().path.read_bytes()
    monkeypatch.setattr(logs, "_FEWEST_BYTES_TO_CACHE", 1)
    for size in range(300, len(text) + 70, 70):
        (fresh := tmp_path / f"{size}.jsonl").write_bytes(text[:size])
        process.path.write_bytes(text[:size])
        expected = goodput.read(fresh).account()
        assert [goodput.read(process.path).account() for _ in ("grown", "unchanged")] == [expected] * 2


def test_lines_read_together_equal_lines_read_alone(tmp_path, monkeypatch):
    with goodput.Recorder(tmp_path) as recorder:
        for step in recorder.batches(range(95, 1100)):
            with recorder.step(step), recorder.phase(f"stage{step % 3}"):
                pass
    text = next(tmp_path.iterdir()).read_bytes()
    decoded, decode = [], parsing._decode
    monkeypatch.setattr(parsing, "_decode", lambda line: decoded.append(line) or decode(line))
    rows = (together := parsing.Parser("")).parse(text)
    events = [json.loads(line) for line in text.splitlines() if b'"phase"' in line]
    assert len(decoded) < len(events) / 20
    assert rows["time"].tolist() == [event["timestamp"] for event in events]
    assert rows["step"].tolist() == [event.get("step", -1) for event in events]
    assert [together.labels[label][0] for label in rows["label"]] == [event["phase"] for event in events]
    assert (rows["action"] == parsing.START).tolist() == [event["event"] == "phase_start" for event in events]


def test_a_released_run_is_read():
    run = Path(__file__).parents[1] / "released" / "1" / "run"
    events = [json.loads(line) for line in next((run / "events").iterdir()).read_text().splitlines()]
    account = goodput.read(run).account()
    assert account.seconds == pytest.approx(events[-1]["timestamp"] - events[0]["timestamp"], abs=1e-5)
    for phase in ("init", "preparation", "checkpoint_save", "export"):
        times = np.array([event["timestamp"] for event in events if event.get("phase") == phase])
        assert account.kinds[phase] == pytest.approx((times[1::2] - times[::2]).sum(), abs=1e-5)
    assert (account.steps_kept, account.devices) == (2, 2) and 0 < account.mfu < 1


def test_logs_joined_into_one_file_are_told_apart(tmp_path):
    parts = Process(tmp_path, 0).steps(1, 1, 1, 1), Process(tmp_path, 10, pid=2).steps(3, 1, 1).end()
    (tmp_path / "all.jsonl").write_text("\ufeff" + "garbage\n".join(part.path.read_text() for part in parts))
    account = goodput.read(tmp_path / "all.jsonl").account()
    assert spent(account) == {"productive": 4, "lost_progress": 1, "recovery": 7}
    assert "1 line(s) are not events" in account.notes[0]


# Every tenth step of 2 s. A stall of 30 s comes before step 30, and a restart from step 20 after step 40.
FIRST = [(0, 0), (20, 10), (40, 20), (90, 30), (110, 40)]
SECOND = [(300, 30), (320, 40), (340, 50)]
INFERRED = {"productive": 100, "lost_progress": 40, "unattributed": 30, "recovery": 170}


@pytest.mark.parametrize(
    ("head", "row"),
    [
        ("Wall time,Step,Value\n", lambda time, step: f"{EPOCH + time},{step},0.5\n"),
        ("\ufeffMy run\r\n\r\nstep;time\r\n", lambda time, step: f"{step};{time},0\r\n"),
        ("step\ttimestamp\n", lambda time, step: f"{step}\t{datetime.fromtimestamp(EPOCH + time, UTC)}\n"),
        (
            "step,date\n",
            lambda time, step: f"{step},{datetime.fromtimestamp(EPOCH + time, UTC):%Y/%m/%d %TZ}\n",
        ),
        ("// exported\n", lambda time, step: f'{{"step": {step}, "time": {time}}}\n'),
        ("", lambda time, step: f'{{"train/global_step": {step}, "_timestamp": {1000 * (EPOCH + time)}}}\n'),
    ],
)
def test_a_table_shows_its_restarts_and_marks_the_rest(tmp_path, head, row):
    (path := tmp_path / "steps.txt").write_bytes(
        (head + "".join(row(*mark) for mark in FIRST + SECOND)).encode()
    )
    account = goodput.read(path).account()
    assert spent(account) == INFERRED
    assert [(stop.steps_lost, stop.seconds_to_recover) for stop in account.interruptions] == [(20, 170)]


def test_tensorboards_files_show_their_restarts(tmp_path):
    writers = pytest.importorskip("tensorboard.summary.writer.record_writer")
    from tensorboard.compat.proto.event_pb2 import Event

    for number, (start, marks) in enumerate([(0, FIRST), (250, SECOND)]):
        with (tmp_path / f"events.out.tfevents.{number}.host").open("wb") as file:
            writer = writers.RecordWriter(file)
            writer.write(Event(wall_time=EPOCH + start, file_version="brain.Event:2").SerializeToString())
            for time, step in marks:
                for tag, at in [("loss", step), ("by_epoch", 0)]:
                    summary = {"value": [{"tag": tag, "simple_value": 1.0}]}
                    writer.write(Event(wall_time=EPOCH + time, step=at, summary=summary).SerializeToString())
            file.write(b"torn")
    account = goodput.read(tmp_path).account()
    assert spent(account) == INFERRED | {"unattributed": 60, "recovery": 140}
    assert any("cut short" in note for note in account.notes)


STEP_START = {"version": 1, "timestamp": EPOCH, "event": "phase_start", "phase": "step", "step": 1}


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("chats.jsonl", b'{"messages": []}\n', "is not an event log"),
        ("metrics.jsonl", b'{"step": 1, "loss": 2.0, "seconds": 1.0}\n', "is not an event log"),
        ("empty", b"", "is not an event log"),
        ("picture.png", bytes(range(256)) * 9, "is not an event log"),
        ("events.out.tfevents.1", b"not a record at all", "is no TensorBoard file"),
        ("events.out.tfevents.2", tfrecords.framed(b"a record of text"), "is no TensorBoard file"),
        ("steps.csv", b"step,time\n1,10\n2,01/02/2026\n", 'line 3: "01/02/2026" is not a time'),
        ("steps.csv", b"step,time\n1,10\n", "not a clock"),
        ("steps.csv", b"step,time\n1,2.1\n2,1.9\n3,2.2\n4,2.0\n", "not how long it took"),
        ("steps.csv", b"step,time\n", "no row has both"),
        ("steps.csv", b"step,time\n1,46035.375\n2,46035.376\n", "spreadsheet's day numbers"),
        ("array.json", json.dumps([STEP_START] * 2, indent=1).encode(), "row 1: this is an event"),
        ("text.jsonl", json.dumps(STEP_START | {"timestamp": "2026-01-01"}).encode(), "a number of seconds"),
        ("new.jsonl", b'{"version": 2, "timestamp": 1, "event": "job_start"}\n', "Upgrade Headway"),
    ],
)
def test_a_file_that_cannot_be_used_gets_a_message(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=message) as error:
        goodput.read(tmp_path / name)
    assert name in str(error.value)


def test_a_missing_path_and_a_folder_of_other_files_get_a_message(tmp_path):
    write_lines(tmp_path / "chats.jsonl", [{"messages": []}])
    with pytest.raises(InputError, match="holds no event log"):
        goodput.read(tmp_path)
    with pytest.raises(InputError, match="nowhere: No such file"):
        goodput.read(tmp_path / "nowhere")


def test_a_file_of_no_events_among_the_logs_is_named(tmp_path):
    Process(tmp_path, 0).steps(1, 1, 1).end()
    (tmp_path / "events" / "damaged.jsonl").write_bytes(bytes(100))
    (tmp_path / "events" / "just-opened.jsonl").touch()
    (note,) = goodput.read(tmp_path).account().notes
    assert "damaged.jsonl holds no events" in note


def test_logs_that_were_merged_by_time_get_a_warning(tmp_path):
    processes = [Process(tmp_path, rank / 10, rank=rank).steps(1, 1, 1, 1) for rank in range(2)]
    events = [json.loads(line) for process in processes for line in process.path.read_text().splitlines()]
    for name, lines in {
        "joined": events,
        "merged": sorted(events, key=lambda event: event["timestamp"]),
    }.items():
        notes = goodput.read(write_lines(tmp_path / name, lines)).account().notes
        assert any("mixes the events of several processes" in note for note in notes) == (name == "merged")
