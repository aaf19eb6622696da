"""Signals, in every phase and to every process."""

import os
import pty
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.harness import ENDLESS, RANDOM, TRAIND, assert_same_run, wait_for

BUSY = RANDOM | {"cluster.ranks_per_node": 2, "data.num_workers": 1}
UNREAD_OUTPUT = (
    "import os, sys; unread, output = os.pipe(); os.set_inheritable(unread, True);"
    "os.dup2(output, 1); os.execv(sys.argv[1], sys.argv[1:])"
)


def test_each_signal_to_every_process_at_once_drains_cleanly(make_project, uninterrupted):
    project = make_project(BUSY)
    numbers = [signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1]
    for step, number in zip([2, 4, 6, 9], numbers, strict=True):
        project.plant(f"update-{step}", "hold", rank=1)
        output = project.start("checkpoint.every_steps=1").preempt_at(
            f"update-{step}", number, True
        )
        assert "warning" not in output
        assert project.checkpoint_steps()[0] == step
        assert project.status()["state"] == "preempted"
    project.run()
    assert_same_run(project, uninterrupted(BUSY))


def test_a_signal_to_one_rank_while_another_is_slow(make_project):
    project = make_project(BUSY)
    project.plant("update-3", "hold", rank=0)
    project.plant("update-3", "SIGTERM", rank=1)
    daemon = project.start()
    reached = project.folder / "reached.update-3"
    daemon.wait_for(lambda: reached.exists() and len(reached.read_text().split()) == 2)
    project.release("update-3")
    assert "SIGTERM reached a rank" in daemon.finish(75)
    assert project.checkpoint_steps() == [3]


def blocks_sigterm(pid):
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.split("SigBlk:")[1].split()[0], 16) >> (signal.SIGTERM - 1) & 1


@pytest.mark.parametrize("phase", ["own imports", "torch's import", "building"])
def test_a_signal_during_start_up(make_project, phase):
    project = make_project()
    project.cold = phase != "building"
    project.plant("build", "hold")
    daemon = project.start()
    if phase == "own imports":
        daemon.wait_for(lambda: blocks_sigterm(daemon.process.pid))
    elif phase == "torch's import":
        daemon.wait_for(daemon.children)
    else:
        project.wait_until_reached("build")
    daemon.send_to_all(signal.SIGTERM)
    assert "Traceback" not in daemon.finish(75)


def start_with_held_writer(project):
    daemon = project.start()
    daemon.wait_for_step(1)
    saved = daemon.post("checkpoints")["step"]
    writer = daemon.hold_writer()
    daemon.wait_for_step(saved + 2)
    return daemon, writer, saved


def test_repeated_sigterm_does_not_cut_the_drain_and_the_api_answers(make_project):
    project = make_project(ENDLESS)
    daemon, writer, saved = start_with_held_writer(project)
    daemon.send(signal.SIGTERM)
    daemon.wait_for_status(lambda status: status["state"] == "draining" and not status["workers"])
    for number in (signal.SIGTERM, signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        daemon.send(number)
        assert daemon.get("/healthz")["state"] == "draining"
    assert daemon.http.get(daemon.url + "/readyz").status_code == 503
    assert "draining" in daemon.post("pause", expect=409)["detail"]
    step = daemon.status()["step"]
    writer.resume()
    daemon.finish(75)
    assert project.checkpoint_steps() == [step, saved]


def test_a_second_ctrl_c_cuts_the_drain_short(make_project):
    project = make_project(ENDLESS)
    daemon, _, saved = start_with_held_writer(project)
    daemon.send(signal.SIGINT)
    daemon.wait_for_state("draining")
    daemon.send(signal.SIGINT)
    assert "before the last checkpoint is written" in daemon.finish(75)
    assert project.checkpoint_steps() == [saved]


def test_the_grace_deadline_ends_a_drain_that_storage_holds_up(make_project):
    project = make_project(ENDLESS | {"recovery.grace_seconds": 1})
    daemon, _, saved = start_with_held_writer(project)
    daemon.send(signal.SIGTERM)
    assert "grace_seconds ran out" in daemon.finish(75)
    assert project.checkpoint_steps() == [saved]


def test_nohup_stays_in_force(make_project):
    project = make_project()
    project.plant("update-3", "hold")
    daemon = project.start(prefix=["nohup"])
    project.wait_until_reached("update-3")
    daemon.send_to_all(signal.SIGHUP)
    project.release("update-3")
    daemon.finish(0)
    assert project.checkpoint_steps() == [10]


def test_a_terminal_shows_a_bar_and_its_closing_drains_the_run(make_project):
    project = make_project(ENDLESS | {"model._target_": "toy.Chatty"})
    project.slow_down()
    terminal, child_end = pty.openpty()
    process = subprocess.Popen(
        [TRAIND, "run", project.file],
        env={**os.environ, **project.environment, "TERM": "xterm", "COLUMNS": "120"},
        preexec_fn=lambda: os.login_tty(child_end),
    )
    os.close(child_end)
    screen = bytearray()
    wait_for(lambda: screen.extend(os.read(terminal, 65536)) or b"steps/s" in screen)
    assert "━" in screen.decode(errors="replace")
    os.close(terminal)
    assert process.wait(60) == 75
    assert project.checkpoints()[0]["reason"] == "preempt"


@pytest.mark.slow
def test_a_reader_that_has_stalled_cannot_hold_up_the_exit(make_project):
    project = make_project(ENDLESS | {"model._target_": "toy.Chatty"})
    daemon = project.start(prefix=[sys.executable, "-c", UNREAD_OUTPUT])
    daemon.wait_for_step(1000)
    daemon.send(signal.SIGTERM)
    daemon.finish(75)
    assert project.checkpoint_steps()[0] >= 1000


def test_the_last_snapshot_waits_for_a_rank_that_is_slow_to_stage(make_project):
    hooks = [{"_target_": "toy.SlowToSave", "step": 10, "seconds": 6}]  # ranks get 5 to clean up
    project = make_project({"cluster.ranks_per_node": 2, "hooks": hooks, "data.val": None})
    assert "resumed" not in project.run()
    assert project.checkpoint_steps() == [10]
