"""Commands that change a run: each holds at its step, also after a crash."""

import socket

import pytest
import torch

import traind
from tests.harness import assert_same_weights, slow
from tests.helpers.plain_loop import train_by_hand

DECAY = {
    "scheduler": {"_target_": "torch.optim.lr_scheduler.ExponentialLR", "gamma": 0.9},
    "train.scheduler_interval": "step",
}


def by_hand(scales):
    """The rates come from the formula, so a scale that compounded would show."""
    rates = [0.01]
    for _ in range(10):
        rates.append(rates[-1] * 0.9)

    def set_rate(step, optimizer):
        in_force = [scale for start, scale in scales.items() if start <= step]
        optimizer.param_groups[0]["lr"] = rates[step] * [1, *in_force][-1]

    return train_by_hand(10, before_step=set_rate)


def send_while_held(daemon, step, send):
    daemon.project.wait_until_reached(f"update-{step}")
    command = send()
    assert command.state == "pending"
    daemon.project.release(f"update-{step}")
    return command


@pytest.mark.parametrize("ranks", [1, slow(2)])
def test_a_scale_and_an_evaluation_replay_at_their_steps_after_a_kill(make_project, ranks):
    project = make_project({**DECAY, "cluster.ranks_per_node": ranks})
    for step in (2, 3, 6, 7):
        project.plant(f"update-{step}", "hold")
    daemon, client = project.start(), traind.Client(project.run_dir)
    sent = [
        send_while_held(daemon, 2, lambda: client.scale_lr(0.5, wait=0)),
        send_while_held(daemon, 3, lambda: client.evaluate(wait=0)),
        send_while_held(daemon, 6, lambda: client.scale_lr(3, wait=0)),
    ]
    done = [daemon.wait_for_command(command.model_dump()) for command in sent]
    assert [(record["state"], record["step"]) for record in done] == [
        ("done", s) for s in (2, 3, 6)
    ]
    assert client.lr().scale == 3
    assert client.lr().lr["default"] == [pytest.approx(0.03 * 0.9**6)]
    daemon.kill()
    assert project.checkpoints() == []

    project.plant("update-9", "hold")
    daemon = project.start()
    project.wait_until_reached("update-9")
    assert daemon.get("/v1/commands")["commands"] == done[::-1]
    project.release("update-9")
    daemon.finish()

    weights, history = by_hand({2: 0.5, 6: 3})
    assert client.history("lr/default").values == history["lr/default"]
    assert client.history("val/loss").steps == [3, 4, 8, 10]
    exact = {"rtol": 0, "atol": 0} if ranks == 1 else {}
    torch.testing.assert_close(dict(project.weights()), dict(weights), **exact)


def test_a_rollback_gives_up_the_future_for_good_and_a_pin_keeps_its_target(make_project):
    project = make_project({**DECAY, "checkpoint.every_steps": 1, "checkpoint.keep_last": 1})
    for step in (2, 7):
        project.plant(f"update-{step}", "hold")
    daemon, client = project.start(), traind.Client(project.run_dir)
    daemon.pause_at(2)
    target = client.checkpoints()[0].id
    assert "pinned" in project.cli("pin", project.run_dir, target)
    client.scale_lr(50)
    client.resume()
    daemon.pause_at(7)
    assert client.evaluate().step == 7
    daemon.wait_for_state("paused")
    assert [(c.step, c.pinned) for c in client.checkpoints()][-1] == (2, True)

    later = client.checkpoints()[0].id
    client.pin(later)
    assert "unpin it first" in daemon.post("rollback", 409, body={"checkpoint": target})["detail"]
    client.unpin(later)
    daemon.post("rollback", 404, body={"checkpoint": "../../etc"})
    assert client.rollback(target).step == 2
    assert (client.status().step, client.lr().scale) == (2, 1)
    assert client.history("train/loss").steps == [1, 2]
    daemon.wait_for(lambda: not (project.store / "checkpoints" / later).exists())
    daemon.wait_for_state("paused")
    client.pause(release=True)
    daemon.post("evaluate", 409)
    assert project.cli("lr", project.run_dir, "--scale=0.25") == "learning rate scaled at step 2\n"
    daemon.kill()
    (project.run_dir / "nodes" / socket.gethostname()).rename(project.run_dir / "nodes" / "far")
    assert "on far may be running" in project.cli("unpin", project.run_dir, target, expect=2)

    assert [checkpoint.id for checkpoint in client.checkpoints()] == [target]
    daemon = project.start()
    daemon.wait_for_state("paused")
    client.resume()
    daemon.finish()
    assert_same_weights(project.weights(), by_hand({2: 0.25})[0])
    assert client.history("val/loss").steps == [4, 8, 10]

    assert "at step 2" in project.cli("rollback", project.run_dir, target)
    assert (client.status().state, client.history("train/loss").steps) == ("stopped", [1, 2])
    assert [folder.name for folder in (project.store / "checkpoints").iterdir()] == [target]
    project.run()
    assert_same_weights(project.weights(), by_hand({})[0])

    next((project.store / "checkpoints" / target).rglob("batched/*")).write_bytes(b"")
    assert "cannot be used" in project.cli("rollback", project.run_dir, target, expect=1)
    assert project.checkpoint_steps() == [10, 2]


def test_a_checkpoint_in_a_pause_has_the_scale_that_was_set_in_it(make_project):
    project = make_project()
    project.plant("update-2", "hold")
    daemon, client = project.start(), traind.Client(project.run_dir)
    daemon.pause_at(2)
    client.scale_lr(0.5)
    client.checkpoint()
    client.scale_lr(9)
    client.rollback(client.checkpoints()[0].id)
    assert client.lr().scale == 0.5


def test_the_target_of_a_rollback_is_not_pruned_while_it_is_checked(make_project):
    project = make_project({"checkpoint.keep_last": 1})
    project.tap()
    project.plant("update-2", "hold")
    project.plant("update-4", "hold")
    daemon, client = project.start(), traind.Client(project.run_dir)
    daemon.pause_at(2)
    project.plant("read-tensors", "hold")
    rollback = client.rollback(client.checkpoints()[0].id, wait=0)
    project.wait_until_reached("read-tensors")
    client.resume()
    daemon.pause_at(4)
    project.release("read-tensors")
    record = daemon.wait_for_command(rollback.model_dump())
    assert (record["state"], record["step"], project.checkpoint_steps()) == ("done", 2, [2])
