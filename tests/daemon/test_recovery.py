"""Crashes and hangs heal by themselves, or end with the cause."""

import contextlib
import os
import signal
import time
from pathlib import Path

import psutil
import pytest

from tests.harness import ENDLESS, RANDOM, assert_same_run

BUSY = RANDOM | {"cluster.ranks_per_node": 2, "data.num_workers": 1}


def test_every_way_for_a_rank_to_die_is_survived(make_project, uninterrupted):
    project = make_project(BUSY)
    deaths = [(2, "raise", 1), (4, "segfault", 0), (5, "SIGKILL", 1), (9, "exit", 1)]
    for step, action, rank in deaths:
        project.plant(f"update-{step}", action, rank)
    project.plant("load-val-7", "SIGKILL", rank=1)
    output = project.run()
    for cause in [
        "rank 1 failed: RuntimeError: planted bug on rank 1",
        "rank 0 was killed by SIGSEGV",
        'faults.py", line',
        "rank 1 was killed by SIGKILL",
        "rank 1 exited with code 0",
        "DataLoader worker",
    ]:
        assert cause in output
    assert project.status()["restarts"] == 5
    assert_same_run(project, uninterrupted(BUSY))


def timed_goodput(daemon):
    return time.monotonic(), daemon.status()["goodput"], time.monotonic()


def test_recovery_is_from_memory_and_the_helpers_may_die_too(make_project, uninterrupted):
    changes = BUSY | {"eval.every_epochs": 10}  # each evaluation forks its loader workers
    project = make_project(ENDLESS | changes)
    project.slow_down()
    daemon = project.start()
    daemon.wait_for_step(1)
    first_asked, first_spent, first_answered = timed_goodput(daemon)
    for count, name in enumerate(["traind-rank-1", "traind-launcher", "traind-forker"], start=1):
        daemon.wait_for_step(daemon.status()["step"] + 20)
        project.processes(name)[0].kill()
        daemon.wait_for_status(lambda s, n=count: s["restarts"] == n and s["state"] == "running")
    assert daemon.get("/v1/checkpoints")["checkpoints"] == []
    assert daemon.output.count("from memory") == 3

    daemon.post("checkpoints")
    project.processes("traind-writer")[0].kill()
    step = daemon.wait_for_step(daemon.status()["step"] + 1)["step"]
    assert daemon.post("checkpoints")["step"] >= step
    writer = daemon.hold_writer()
    daemon.wait_for_step(daemon.status()["step"] + 1)
    command = daemon.post("pause", expect=202, wait=0)
    daemon.wait_for_state("paused")
    writer.kill()
    assert daemon.wait_for_command(command)["state"] == "done"

    asked, spent, answered = timed_goodput(daemon)
    assert all(
        spent[f"{name}_seconds"] > 0 for name in ("useful", "blocked", "recovering", "paused")
    )
    # By the test's own clock, no second was left out of the accounts, and none counted twice.
    parts = spent.keys() - {"wall_seconds", "ratio"}
    accounted = sum(spent[name] - first_spent[name] for name in parts)
    assert asked - first_answered <= accounted <= answered - first_asked
    last = daemon.post("stop")["step"] + 3
    daemon.finish()
    project.run(f"train.max_steps={last}")
    whole = changes | {"train.max_steps": last, "data.num_workers": 0}
    assert_same_run(project, uninterrupted(whole))


def test_a_bug_that_recurs_fails_with_the_first_ranks_own_traceback(make_project):
    project = make_project(BUSY | {"recovery.max_restarts": 2, "checkpoint.every_steps": 2})
    project.plant("load-val-2", "raise", rank=1, always=True)
    output = project.run("data.num_workers=0", expect=1)
    status = project.status()
    assert (status["state"], status["restarts"], status["last_error"]["rank"]) == ("failed", 2, 1)
    (log,) = project.run_dir.glob("nodes/*/traind.log")
    for text in (output, log.read_text(), status["last_error"]["traceback"]):
        assert 'raise RuntimeError(f"planted bug on rank {rank}")' in text
        assert "gloo" not in text
    assert "restarting the ranks in 0.25 s" in output
    assert 2 <= project.checkpoint_steps()[0] <= 4
    project.cli("verify", project.run_dir)


def test_a_hang_in_each_phase_records_every_ranks_stack(make_project, uninterrupted):
    deadlines = {"hang_seconds": 3, "startup_seconds": 6, "eval_seconds": 4}
    project = make_project(BUSY | {"recovery": deadlines})
    for point in ("build", "update-2", "load-val-2"):
        project.plant(point, "hang", rank=1)
    output = project.run()
    reports = output.split("the ranks hang")[1:]
    assert [report.split("\n")[0].split("(")[1] for report in reports] == [
        "start-up)",
        "step)",
        "evaluation)",
    ]
    assert all("rank 0:" in report and "rank 1:" in report for report in reports)
    assert all("stuck_in_user_code" in report.split("rank 1:")[1] for report in reports[:2])
    assert_same_run(project, uninterrupted(BUSY))


@pytest.mark.slow
def test_a_slow_write_and_a_pause_are_not_hangs(make_project):
    """Each lasts longer than the deadline, and than the collectives' timeout, which is 9 s here."""
    deadlines = {"hang_seconds": 2, "startup_seconds": 3}
    changes = {"recovery": deadlines, "checkpoint.every_steps": 5, "cluster.ranks_per_node": 2}
    daemon = make_project(ENDLESS | changes).start()
    restarts = daemon.wait_for_status(lambda status: status["last_checkpoint"])["restarts"]
    writer = daemon.hold_writer()
    time.sleep(10)
    writer.resume()
    step = daemon.post("pause")["step"]
    time.sleep(10)
    daemon.post("resume")
    assert daemon.wait_for_step(step + 1)["restarts"] == restarts


def test_preemption_writes_the_snapshot_in_memory_when_the_ranks_are_stuck(make_project):
    project = make_project(ENDLESS | {"recovery.grace_seconds": 8})
    project.slow_down()
    project.plant("update-80", "hang")
    daemon = project.start()
    project.wait_until_reached("update-80")
    assert daemon.status()["last_checkpoint"] is None
    daemon.send(signal.SIGTERM)
    daemon.finish(75)
    (step,) = project.checkpoint_steps()
    assert 0 < step < 80
    assert f"resumed at step {step} " in project.run("train.max_steps=81")


def test_a_pause_with_release_ends_the_ranks_and_resumes_exactly(make_project, uninterrupted):
    project = make_project(BUSY)
    project.plant("update-3", "hold")
    project.plant("update-6", "hold")
    daemon = project.start()
    for step, restart_daemon in [(3, False), (6, True)]:
        project.wait_until_reached(f"update-{step}")
        command = daemon.post("pause", expect=202, wait=0, body={"release": True})
        project.release(f"update-{step}")
        assert daemon.wait_for_command(command)["step"] == step
        if restart_daemon:
            daemon.kill()
            daemon = project.start()
        assert daemon.wait_for_state("paused")["workers"] == []
        assert daemon.post("checkpoints")["step"] == step
        daemon.wait_for(lambda: not project.processes(("traind-rank", "traind-loader")))
        assert daemon.post("resume")["step"] == step
    daemon.finish()
    assert project.status()["restarts"] == 0
    assert_same_run(project, uninterrupted(BUSY))


@pytest.mark.slow
def test_nothing_piles_up_over_restarts_and_200_checkpoints(make_project):
    project = make_project(ENDLESS | {"checkpoint.every_steps": 1, "data.num_workers": 1})
    project.environment["TMPDIR"] = str(too_long_for_sockets := project.folder / ("t" * 100))
    too_long_for_sockets.mkdir()
    daemon = project.start()

    def holdings():
        daemon.post("pause")
        counts = {
            p.name(): p.num_fds() for p in project.processes(("traind-writer", "traind-fork"))
        }
        loaders = project.processes("traind-loader")
        assert len(loaders) <= 2  # a pause may fall into an evaluation, which has one too
        counts |= {
            "processes": len(project.processes()) - len(loaders),
            "daemon": descriptors(daemon.process.pid),
        }
        daemon.post("resume")
        return counts

    def descriptors(pid):
        """Files of the store come and go, so they do not count."""
        targets = []
        for link in Path(f"/proc/{pid}/fd").iterdir():
            with contextlib.suppress(FileNotFoundError):
                targets.append(link.readlink())
        return sum(not target.is_relative_to(project.store) for target in targets)

    daemon.wait_for_step(5)
    before = holdings()
    for _ in range(5):
        os.kill(daemon.status()["workers"][0]["pid"], signal.SIGKILL)
        daemon.wait_for_step(daemon.status()["step"] + 41)
    after = holdings()
    assert all(after[name] <= before[name] + (name == "daemon") for name in before), (before, after)
    daemon.post("pause")
    loader = min(project.processes("traind-loader"), key=psutil.Process.create_time)
    sockets = daemon.wait_for(lambda: [c.laddr for c in loader.net_connections("unix") if c.laddr])
    leftover = Path(f"/dev/shm/torch_{loader.pid}_1_0")
    leftover.touch()
    daemon.kill()
    assert not Path(sockets[0]).parent.exists()
    assert not leftover.exists()


def test_a_pause_that_was_resumed_does_not_come_back_with_new_ranks(make_project):
    checkpoint = {"every_steps": 1, "max_wait_seconds": 0}
    daemon = make_project(ENDLESS | {"checkpoint": checkpoint}).start()
    daemon.wait_for_status(lambda status: status["last_checkpoint"])
    daemon.hold_writer()
    daemon.wait_for_step(daemon.status()["step"] + 50)  # by now both buffers wait for the writer
    daemon.post("pause", expect=202, wait=0)
    daemon.wait_for_state("paused")
    step = daemon.post("resume")["step"]
    os.kill(daemon.status()["workers"][0]["pid"], signal.SIGKILL)
    daemon.wait_for_status(lambda status: status["restarts"])
    daemon.wait_for_status(lambda status: status["state"] == "running" and status["step"] > step)
