"""Each exporter, read back by the real thing. Nothing leaves loopback."""

import itertools
import json
import os
import socket
import struct
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from http.client import HTTPConnection
from importlib.util import find_spec
from urllib.parse import quote

import psutil
import pytest

from headway.config import load
from headway.exporters import exporting, following
from headway.exporters.cloud_monitoring import CloudMonitoring
from headway.exporters.delivery import Sample
from tests.made_up_runs import append, metrics_line, write_run, write_worker
from tests.servers import LOOPBACK, NO_LOOK_UPS, free_ports, require_package, require_program

KEPT_LOSSES = {step: pytest.approx(8 / step) for step in range(1, 14)}


def settings(**values):
    return load(values={f"metrics.{key}": value for key, value in values.items()})


def eventually(find):
    deadline = time.monotonic() + 120
    while time.monotonic() < deadline:
        with suppress(ConnectionError):
            if found := find():
                return found
        time.sleep(0.1)
    pytest.fail("it did not come")


def test_tensorboard_reads_the_steps_that_were_kept(tmp_path):
    require_package("tensorboard")
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    told = []
    with exporting(tmp_path, settings(tensorboard=True), told.append):
        write_run(tmp_path)
    read = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert [(each.step, each.value) for each in read.Scalars("loss")] == list(KEPT_LOSSES.items())
    assert [(each.step, each.value) for each in read.Scalars("eval_loss")] == [(13, 0.75)]
    assert [(each.step, each.value) for each in read.Scalars("eval_loss/math")] == [(13, 0.5)]
    assert read.Scalars("badput/hang")[-1].value == 0
    assert read.Scalars("goodput")[-1].value == pytest.approx(26 / 42)
    assert read.Scalars("badput/lost_progress")[-1].value == pytest.approx(4 / 42)

    with exporting(tmp_path, settings(tensorboard=True), told.append):
        append(tmp_path / "metrics.jsonl", metrics_line(12, loss=1e300), metrics_line(2**40, loss=-3.0))
    read = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    found = [(each.step, each.value) for each in read.Scalars("loss")]
    assert (found[10:], told) == ([(11, KEPT_LOSSES[11]), (12, float("inf")), (2**40, -3)], [])


def test_prometheus_scrapes_an_endpoint_that_is_on_loopback_only(tmp_path, monkeypatch):
    program, (ours, theirs) = require_program("prometheus"), free_ports(2)
    monkeypatch.setattr(following, "SECONDS_BETWEEN_ACCOUNTS", 0)
    monkeypatch.setattr(following, "ACCOUNTING_SHARE", 1)
    job = {
        "job_name": "headway",
        "scrape_interval": "1s",
        "static_configs": [{"targets": [f"{LOOPBACK}:{ours}"]}],
    }
    (tmp_path / "prometheus.yml").write_text(json.dumps({"scrape_configs": [job]}))

    def query(text):
        connection = HTTPConnection(LOOPBACK, theirs)
        connection.request("GET", f"/api/v1/query?query={quote(text)}")
        answer = connection.getresponse()
        results = json.load(answer)["data"]["result"] if answer.status == 200 else []
        return [(each["metric"]["run"], float(each["value"][1])) for each in results]

    run = tmp_path / 'a "run"\\'
    run.mkdir()
    command = [program, f"--web.listen-address={LOOPBACK}:{theirs}"]
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.DEVNULL) as server:
        try:
            with exporting(run, settings(prometheus=ours), print):
                write_run(run, own="my phase")
                assert eventually(lambda: query("headway_step == 13")) == [(run.name, 13)]
                own = eventually(lambda: query('headway_badput{kind="my phase"}'))
                assert own == [(run.name, pytest.approx(1 / 43))]
                assert query("headway_loss") == [(run.name, 8 / 13)]
                assert query("headway_eval_loss") == [(run.name, 0.75)]
                assert query('headway_eval_loss_by_set{set="math"}') == [(run.name, 0.5)]
                assert query("headway_tokens_per_second") == [(run.name, 50)]
                listening = [
                    each.laddr for each in psutil.Process().net_connections() if each.status == "LISTEN"
                ]
                assert [address.ip for address in listening if address.port == ours] == [LOOPBACK]
        finally:
            server.kill()


def test_a_port_that_is_taken_is_told_and_stops_nothing(tmp_path):
    told = []
    taken = socket.create_server((LOOPBACK, 0))
    with taken, exporting(tmp_path, settings(prometheus=taken.getsockname()[1]), told.append):
        append(tmp_path / "metrics.jsonl", metrics_line(1))
        eventually(lambda: told)
    assert "Address already in use" in told[0] and "did not get 1 of 1" in told[1]


def wandb_records(file):
    """A LevelDB log: after a header, records in pieces that do not cross a block of 32 KiB."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, pieces = file.read_bytes(), 7, b""
    while at + 7 <= len(data):
        if -at % 32_768 in range(1, 7):
            at += -at % 32_768
            continue
        _, length, kind = struct.unpack_from("<IHB", data, at)
        pieces, at = pieces + data[at + 7 : at + 7 + length], at + 7 + length
        if kind in (1, 4):
            yield Record.FromString(pieces)
            pieces = b""


def run_with_wandb(program, run, **variables):
    """W&B's address is a port on loopback that refuses, and its error reporting is off."""
    if not (os.environ.get("CI") or find_spec("wandb")):
        pytest.skip("wandb is not installed")
    with socket.socket() as closed:
        closed.bind((LOOPBACK, 0))
        variables |= {f"WANDB_{name}_DIR": str(run.parent) for name in ("CONFIG", "CACHE", "DATA")}
        variables |= {"WANDB_BASE_URL": f"http://{LOOPBACK}:{closed.getsockname()[1]}"}
        environment = os.environ | NO_LOOK_UPS | variables | {"WANDB_ERROR_REPORTING": "false"}
        command = [sys.executable, "-c", program, run]
        return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)


@pytest.mark.slow
def test_a_process_can_exit_while_wandb_is_down(tmp_path):
    program = """
import sys
from pathlib import Path
from headway.config import load
from headway.exporters import exporting
from tests.made_up_runs import append, metrics_line

with exporting(run := Path(sys.argv[1]), load(sets=["metrics.wandb=project"]), print):
    append(run / "metrics.jsonl", metrics_line(1))
"""
    (run := tmp_path / "run").mkdir()
    done = run_with_wandb(program, run, WANDB_MODE="online", WANDB_API_KEY="0" * 40)
    assert (done.returncode, "did not get 1 of 1 samples" in done.stdout) == (0, True), done.stderr


def test_wandb_gets_one_run_across_two_starts(tmp_path):
    program = """
import sys
from pathlib import Path
from headway.config import load
from headway.exporters import delivery, exporting
from tests.made_up_runs import append, metrics_line, write_run

delivery.CLOSING_SECONDS = 300
run = Path(sys.argv[1])
config = load(sets=["metrics.wandb=team/project", "data.train=https://me:hunter2@example.com/a.jsonl"])
with exporting(run, config, print):
    write_run(run, optimizer={"warmup_steps": 3})
with exporting(run, config, print):
    append(run / "metrics.jsonl", metrics_line(14))
"""
    (run := tmp_path / "run").mkdir()
    done = run_with_wandb(program, run, WANDB_MODE="offline")
    assert (done.returncode, done.stdout) == (0, ""), done.stderr

    files = sorted(run.glob("wandb/offline-run-*/*.wandb"))
    records = [record for file in files for record in wandb_records(file)]
    runs = [record.run for record in records if record.HasField("run")]
    assert {(each.run_id, each.entity, each.project, each.display_name) for each in runs} == {
        ((run / "wandb" / "run-id").read_text(), "team", "project", "run")
    }
    rows = [
        {item.key or item.nested_key[0]: json.loads(item.value_json) for item in record.history.item}
        for record in records
    ]
    assert {row["step"]: row["loss"] for row in rows if "loss" in row} == KEPT_LOSSES | {14: 8 / 14}
    assert [row["goodput"] for row in rows if "goodput" in row][-1] == pytest.approx(26 / 42)
    assert {item.key: item.value_json for each in records for item in each.config.update}[
        "optimizer.warmup_steps"
    ] == "3"
    assert not any(b"hunter2" in file.read_bytes() for file in files)


@pytest.fixture
def monitoring(monkeypatch):
    """A gRPC server that notes each request, and when it came. It answers with `refusals` first."""
    require_package("google.cloud.monitoring_v3")
    import grpc
    from google.cloud.monitoring_v3 import CreateTimeSeriesRequest

    for name, value in NO_LOOK_UPS.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr("google.auth.default", lambda *_, **__: pytest.fail("it looked for credentials"))
    requests, refusals = [], []

    def create(request, context):
        assert "authorization" not in dict(context.invocation_metadata())
        requests.append(request)
        if refusals:
            context.abort(grpc.StatusCode.UNAVAILABLE, refusals.pop())
        return b""

    method = grpc.unary_unary_rpc_method_handler(create, CreateTimeSeriesRequest.deserialize)
    service = grpc.method_handlers_generic_handler(
        "google.monitoring.v3.MetricService", {"CreateTimeSeries": method}
    )
    server = grpc.server(ThreadPoolExecutor(1), [service])
    port = server.add_insecure_port(f"{LOOPBACK}:0")
    server.start()
    yield f"{LOOPBACK}:{port}", requests, refusals
    server.stop(None).wait()


def test_cloud_monitoring_is_retried_and_gets_a_point_in_five_seconds_at_most(tmp_path, monitoring):
    endpoint, requests, refusals = monitoring
    refusals.append("try later")
    told, config = [], settings(cloud_monitoring="project", cloud_monitoring_endpoint=endpoint)
    with exporting(tmp_path, config, told.append):
        append(tmp_path / "metrics.jsonl", metrics_line(1), metrics_line(2))
        eventually(lambda: len(told) == 2)
        append(tmp_path / "metrics.jsonl", metrics_line(3), metrics_line(4))
        write_worker(tmp_path, 0, range(1, 5))
    assert "try later" in told[0] and told[1:] == ["Cloud Monitoring works again."]
    assert {request.name for request in requests} == {"projects/project"}
    points = {}
    for series in itertools.chain.from_iterable(request.time_series for request in requests):
        (point,) = series.points
        key = (
            series.metric.type.removeprefix("custom.googleapis.com/headway/"),
            series.metric.labels.get("kind"),
        )
        points.setdefault(key, []).append((point.interval.end_time.timestamp(), point.value.double_value))
    assert [value for _, value in points["loss", None]][-2:] == [4, 2]
    assert points["badput", "init"][-1][1] == pytest.approx(4 / 12)
    assert all(
        after[0] - before[0] >= 5 for each in points.values() for before, after in itertools.pairwise(each)
    )


def test_cloud_monitoring_gets_no_more_than_a_request_and_a_label_may_hold(monitoring):
    endpoint, requests, _ = monitoring
    sink = CloudMonitoring("project", endpoint, "€" * 1000)
    sink.open()
    sink.send([Sample(0.0, 1, {f"badput/{kind}": 0.0 for kind in range(449)} | {"loss": float("nan")})])
    sink.close(failed=False)
    assert [len(request.time_series) for request in requests] == [200, 200, 50]
    assert requests[0].time_series[0].metric.labels["run"] == "€" * 341
