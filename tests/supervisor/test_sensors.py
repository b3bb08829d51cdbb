"""What an agent senses: progress, notices, checks and GPUs."""

import json
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import pytest

from headway import assignment
from headway.supervisor import sensors
from headway.supervisor.files import Files
from headway.supervisor.gpus import Gpus
from headway.supervisor.progress import Progress
from headway.supervisor.tail import Tail


def lines(*events):
    names = ("timestamp", "event", "phase", "step", "tier")
    return "".join(json.dumps(dict(zip(names, event, strict=False))) + "\n" for event in events)


def test_a_steps_length_leaves_out_the_first_step_and_nested_phases():
    progress = Progress(None)
    progress.read_events(
        lines((0, "phase_start", "step", 1), (30, "phase_end", "step", 1), (31, "heartbeat"))
    )
    assert (progress.step, progress.phase, progress.longest(), progress.marks) == (1, "", None, 2)
    progress.read_events(
        lines((30, "phase_start", "step", 2), (31, "phase_start", "evaluation")) + "torn\n[]\n"
    )
    assert progress.phase == "evaluation"
    progress.read_events(lines((91, "phase_end", "evaluation"), (92, "phase_end", "step", 2)))
    assert (progress.step, progress.longest()) == (2, 2)


def test_a_snapshot_is_not_given_a_durable_saves_time():
    progress = Progress(None)
    for start, end, tier in ((0, 90, "durable"), (90, 91, "snapshot")):
        edges = ((start, "phase_start"), (end, "phase_end"))
        progress.read_events(lines(*((*edge, "checkpoint_save", 1, tier) for edge in edges)))
    progress.read_events(lines((95, "phase_start", "checkpoint_save", 2, "snapshot")))
    assert (progress.phase, progress.longest()) == ("snapshot", 1)


@pytest.mark.parametrize(
    ("pattern", "output", "steps"),
    [
        (r"step ([\d,]+)", "step 999\nloading\nstep 1,000\n", [999, 1000]),
        (r"(loss) at (?P<step>\d+)", "loss at 7\r\n", [7]),
        (r"(\d+)/9", "1/9\r1/9\r2/9\r", [1, 2]),
        ("loss", "loss 1.5\nloss 1.4\n", [1, 2]),
    ],
)
def test_a_pattern_finds_the_steps(pattern, output, steps):
    assert Progress(pattern).read_output(output, 0.0) == steps


def test_half_a_line_waits_for_the_rest(tmp_path):
    tail = Tail(tmp_path / "log")
    tail.path.write_text("step 1\nstep 1")
    assert tail.take() == "step 1\n"
    tail.path.write_text("step 1\nstep 12\n")
    assert tail.take() == "step 12\n"


@pytest.mark.parametrize(
    ("path", "calm", "alarm"),
    [
        ("/latest/meta-data/spot/instance-action", None, '{"action": "terminate"}'),
        ("/computeMetadata/v1/instance/preempted", "FALSE", "TRUE"),
        (
            "/metadata/scheduledevents",
            '{"Events": [{"EventType": "Freeze"}]}',
            '{"Events": [{"EventType": "Preempt"}]}',
        ),
    ],
)
def test_an_endpoint_gives_notice(path, calm, alarm):
    answers = [alarm, calm]

    class Endpoint(BaseHTTPRequestHandler):
        def do_PUT(self):
            self.reply("token")

        def do_GET(self):
            is_let_in = "latest" not in path or self.headers["X-aws-ec2-metadata-token"] == "token"
            self.reply(answers.pop() if is_let_in else None)

        def reply(self, text):
            self.send_response(404 if text is None else 200)
            self.end_headers()
            self.wfile.write((text or "not found").encode())

    with HTTPServer(("127.0.0.1", 0), Endpoint) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}{path}"
        assert [sensors.notice(None, url, "a") for _ in range(2)] == [None, f"{url} gives notice"]
        server.shutdown()


def test_a_check_that_never_ends_has_failed():
    assert sensors.failed_check("sleep 1000", "a", 0.05) == "cluster.check did not end within 0.05 s"
    assert sensors.failed_check("echo no link on $HEADWAY_HOST; exit 3", "a", 60).endswith("3 (no link on a)")


def test_only_a_gpus_own_new_errors_are_faults(monkeypatch):
    """NVML's real binding, with made-up answers in place of a driver's."""
    nvml = pytest.importorskip("pynvml")
    xids, errors = [], [4]

    def next_event(events, milliseconds):
        if not xids:
            raise nvml.NVMLError(nvml.NVML_ERROR_TIMEOUT)
        return SimpleNamespace(device="card", eventData=xids.pop())

    answers = {"Init": None, "EventSetCreate": None, "DeviceGetCount": 1, "DeviceGetHandleByIndex": "card"}
    answers |= {"DeviceGetUUID": "GPU-1", "DeviceRegisterEvents": None, "DeviceGetIndex": 0}
    for name, answer in answers.items():
        monkeypatch.setattr(nvml, f"nvml{name}", lambda *arguments, answer=answer: answer)
    monkeypatch.setattr(nvml, "nvmlEventSetWait_v2", next_event)
    monkeypatch.setattr(nvml, "nvmlDeviceGetTotalEccErrors", lambda *arguments: errors[0])
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    gpus = Gpus()
    xids += [13, 31]
    assert gpus.fault() is None
    errors[0] += 1
    assert gpus.fault() == "GPU 0 has 5 uncorrected ECC error(s)"
    xids.append(79)
    assert Gpus().fault() == "GPU 0 has Xid 79, it has fallen off the bus"


def test_a_stale_worker_dies_before_it_writes(tmp_path):
    files = Files(tmp_path)
    files.folder.mkdir()
    fields = dict.fromkeys(assignment.Assignment.__annotations__) | {"attempt": 7, "fence": str(files.fence)}
    (tmp_path / "assignment").write_text(json.dumps(fields))
    script = f"""
import os
os.environ[{assignment.VARIABLE!r}] = {str(tmp_path / "assignment")!r}
from headway import assignment
assignment.leave_if_stale()
print("written")"""

    def write(allowed):
        files.admit_only(allowed)
        return subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout

    assert (write(7), write(8)) == ("written\n", "")
