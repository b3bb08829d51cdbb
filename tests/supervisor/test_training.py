"""`headway train --hosts N` under faults. On the same number of hosts it must end with an undisturbed run's bits."""

import os
import signal
from itertools import pairwise

import pytest

from headway import goodput
from tests import chaos
from tests.runs import Run, assert_same_bits

STEPS = 100
SETTINGS = {
    "train__steps": STEPS,
    "sharding__fsdp": 2,
    "checkpoint__snapshots": 5,
    "optimizer__learning_rate": 1e-3,
}
ENVIRONMENT = os.environ | {"JAX_NUM_CPU_DEVICES": "1"}
BOTH = ["host-0", "host-1"]


def started(run, traps, launcher=chaos.HEADWAY, **changes):
    arguments = [*run.arguments(**changes), "--hosts=2"]
    return chaos.supervised(run.out, arguments, traps.environment(ENVIRONMENT), launcher)


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    run = Run(tmp_path_factory.mktemp("undisturbed"), **SETTINGS)
    with chaos.supervised(run.out, [*run.arguments(), "--hosts=2"], ENVIRONMENT) as live:
        assert (live.finish(), live.causes()) == (0, []), live.printed()
    return run


@pytest.fixture
def run(undisturbed, request):
    return Run(undisturbed.out.parent, request.node.originalname, **SETTINGS)


@pytest.fixture
def traps(tmp_path):
    return chaos.Traps(tmp_path / "traps")


def assert_undisturbed(run, undisturbed):
    assert_same_bits(run.weights(), undisturbed.weights())
    assert run.column("loss") == undisturbed.column("loss")


def advance(live, traps, attempt, step):
    """Until that attempt has passed that step."""
    traps.brake_after(step + 5)
    live.wait_for_attempt(attempt)
    live.wait_for_steps(1)
    live.wait(lambda: live.steps()[-1] >= step)


def finish(live, traps):
    traps.brake_after(STEPS)
    assert live.finish() == 0, live.printed()


def test_killed_and_stopped_workers_and_a_lost_host_change_no_bit(run, undisturbed, traps):
    with started(run, traps, checkpoint__every=90) as live:
        advance(live, traps, 1, step=20)
        live.kill_worker(1)
        advance(live, traps, 2, step=35)
        traps.kill(rank=1, phase="checkpoint_restore")
        live.kill_worker(0)
        advance(live, traps, 4, step=50)
        live.freeze_worker(1)
        advance(live, traps, 5, step=65)
        live.lose_host("host-0")
        traps.kill(rank=0, phase="checkpoint_save", tier="durable")
        finish(live, traps)
        assert live.causes() == ["crash"] * 3 + ["hang", "host_lost", "crash"]
        assert live.attempts() == [BOTH] * 7
        steps = live.steps()
    assert traps.sprung() == ["checkpoint_restore", "checkpoint_save"]
    assert_undisturbed(run, undisturbed)
    # Every restart came from a snapshot, the lost host's too, and none traced the step again.
    assert max(before - after for before, after in pairwise(steps)) <= 15
    assert traps.compilations() == 2
    for rank in (0, 1):
        assert "loop.py" in (run.out / "stacks" / f"attempt-4-rank-{rank}.txt").read_text()


def test_shrinking_and_growing_skips_and_repeats_no_example(run, undisturbed, traps, tmp_path):
    away = tmp_path / "away-host-0"
    check = f"test ! -e {tmp_path}/away-$HEADWAY_HOST"
    with started(run, traps, cluster__min_hosts=1, cluster__check=check, cluster__check_every=1) as live:
        advance(live, traps, 1, step=20)
        # Its successor fails the check, and holds nothing: the one host left reads its own copy.
        controller = live.controller()
        controller.suspend()
        away.touch()
        live.lose_host("host-0")
        controller.resume()
        advance(live, traps, 2, step=40)
        away.unlink()
        live.wait_for_attempt(3)
        finish(live, traps)
        assert live.attempts() == [BOTH, ["host-1"], ["host-1", "host-0"]]
        assert live.steps().count(1) == 1
    assert run.column("step") == list(range(1, STEPS + 1))
    for name in ("tokens", "target_tokens"):
        assert run.column(name) == undisturbed.column(name)
    assert run.column("loss") == pytest.approx(undisturbed.column("loss"), abs=1e-4)


def test_preemption_a_killed_controller_and_a_damaged_checkpoint_change_no_bit(run, undisturbed, traps):
    with started(run, traps) as live:
        advance(live, traps, 1, step=20)
        live.preempt_everything()
        assert live.finish() == 143, live.printed()
        saved = live.steps()[-1]
        assert f"Stopped and saved at step {saved}." in live.printed()
    with started(run, traps, checkpoint__every=50) as live:
        advance(live, traps, 2, step=50)
        live.wait(lambda: 50 in run.saved_steps())
        killed = live.signal_controller(signal.SIGKILL)
        assert live.finish() == -signal.SIGKILL
        assert live.steps().count(saved) == 1
    for file in (run.out / "checkpoints" / "50").rglob("*"):
        if file.is_file() and file.stat().st_size > 20_000:
            os.truncate(file, 100)
    with started(run, traps) as live:
        finish(live, traps)
        assert "50 is damaged" in live.printed()
        assert f"Resuming from step {saved}." in live.printed()
        resumed = live.events("attempt_start")[-1]["timestamp"]
    assert_undisturbed(run, undisturbed)
    gap = goodput.read(run.out).account(killed, resumed)
    assert gap.seconds == pytest.approx(resumed - killed)
    assert gap.goodput == 0


def test_a_partition_changes_no_bit(run, undisturbed, traps):
    with chaos.network(BOTH) as network, started(run, traps, network.launcher) as live:
        advance(live, traps, 1, step=20)
        # Rank 0 is the one that writes, so it is the one whose survival would do harm.
        stale = live.worker(0)
        network.connect("host-0", False)
        live.wait(lambda: live.causes() and not chaos.is_alive(stale))
        live.wait(lambda: any(host["state"] == "lost" for host in live.status()["hosts"]))
        network.connect("host-0", True)
        finish(live, traps)
        assert live.attempts() == [BOTH, BOTH]
        assert live.steps().count(1) == 1
    assert_undisturbed(run, undisturbed)


@pytest.mark.slow
def test_a_leader_killed_before_a_metrics_line_is_not_outrun_by_a_replicas_snapshot(tmp_path, traps):
    run = Run(tmp_path, train__steps=6, sharding__data=2, checkpoint__snapshots=1)
    traps.brake_after(0)
    traps.kill_before_metrics(step=4)
    with started(run, traps) as live:
        assert (live.finish(), live.causes()) == (0, ["crash"]), live.printed()
        assert "It was in memory" in live.printed()
    assert run.column("step") == [1, 2, 3, 4, 5, 6]


@pytest.mark.slow
def test_a_spare_takes_a_lost_hosts_place(run, undisturbed, traps):
    with started(run, traps, cluster__spares=1) as live:
        advance(live, traps, 1, step=20)
        first = live.attempts()[0]
        live.lose_host(first[1])
        finish(live, traps)
        (spare,) = {*BOTH, "host-2"} - set(first)
        assert live.attempts() == [first, [first[0], spare]]
        assert live.steps().count(1) == 1
    assert_undisturbed(run, undisturbed)


@pytest.mark.slow
def test_three_time_limits_in_a_row_lose_no_step(run, undisturbed, traps):
    for turn in (1, 2, 3):
        with started(run, traps) as live:
            advance(live, traps, turn, step=20 * turn)
            live.signal_controller(signal.SIGUSR1)
            assert live.finish() == 143, live.printed()
    with started(run, traps) as live:
        finish(live, traps)
        assert live.causes() == ["time_limit"] * 3
        assert live.steps() == list(range(1, STEPS + 1))
    assert_undisturbed(run, undisturbed)
