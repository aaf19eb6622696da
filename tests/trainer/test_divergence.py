"""Values that are not finite never reach the weights or a checkpoint."""

import shutil
from pathlib import Path

import pytest
import torch
import toy

from tests.harness import RANDOM, assert_same_run, assert_same_weights, slow, unreadable
from tests.helpers.plain_loop import train_by_hand

# With no shuffling, sample 7 is in the second batch of each epoch of four.
POISONED = {"model.norm": True, "data.train.poisoned": [7]}
STEP_LR = {
    "scheduler": {"_target_": "torch.optim.lr_scheduler.StepLR", "step_size": 2, "gamma": 0.5},
    "train.scheduler_interval": "step",
}


def by_hand(steps, **options):
    return train_by_hand(
        steps,
        model=lambda: toy.Net(norm=True),
        scheduler=lambda optimizer: torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5),
        **options,
    )


@pytest.mark.parametrize("harm", ["loss", "gradient", "statistics"])
def test_a_skip_is_as_if_the_batch_had_not_been_there(make_project, harm):
    model = {} if harm == "loss" else {"model": {"_target_": "toy.Spiking", "harm": harm}}
    project = make_project(POISONED | STEP_LR | model)
    assert "skipped the batch" in project.run()
    weights, history = by_hand(10, leave_out=[1, 5, 9])
    assert_same_weights(project.weights(), weights)
    assert project.histories()["train/loss"]["values"] == history["train/loss"]
    assert project.status()["skipped_batches"] == 3


def test_all_ranks_skip_when_one_has_the_bad_sample_and_a_resume_is_exact(
    make_project, uninterrupted
):
    changes = RANDOM | POISONED | {"cluster.ranks_per_node": 2}
    project = make_project(changes)
    project.plant("update-5", "SIGTERM")
    project.run(expect=75)
    project.run()
    assert project.status()["skipped_batches"] >= 2
    assert all(weight.isfinite().all() for weight in project.weights().values())
    assert_same_run(project, uninterrupted(changes))


@pytest.mark.parametrize(
    ("policy", "every_steps"),
    [
        *(slow("rollback", None), ("rollback", 1), slow("rollback", 5)),
        *(("skip", None), slow("skip", 1), slow("skip", 5)),
    ],
)
def test_a_rollback_depends_on_step_numbers_alone(make_project, policy, every_steps):
    """With `skip`, batches 8 and 9 are skipped, and batch 10 shows that it persists."""
    bad = [50] if policy == "rollback" else [50, 56, 62]
    recovery = {"on_nonfinite": policy, "rollback_steps": 3, "max_skips": 2}
    changes = {"data.train.size": 120, "data.train.poisoned": bad, "recovery": recovery}
    changes |= {"train.max_steps": 12, "checkpoint.every_steps": every_steps}
    project = make_project(POISONED | STEP_LR | changes | {"checkpoint.keep_last": 1})
    if every_steps:
        project.plant("update-8", "SIGTERM")
        project.run(expect=75)
    project.plant("load-train-75", "hold")
    daemon = project.start()
    project.wait_until_reached("load-train-75")
    daemon.wait_for(lambda: "rolling back to step 5" in daemon.output)
    daemon.kill()
    project.run()
    weights, history = by_hand(12, size=120, leave_out=range(5, 8 + len(bad)))
    assert_same_weights(project.weights(), weights)
    assert project.histories()["train/loss"]["values"] == history["train/loss"]
    assert project.checkpoint_steps() == [12]


def test_a_rollback_waits_for_a_store_that_is_down(make_project):
    recovery = {"on_nonfinite": "rollback", "rollback_steps": 3}
    changes = {"data.train.size": 120, "data.train.poisoned": [50], "recovery": recovery}
    project = make_project(POISONED | STEP_LR | changes | {"checkpoint.every_steps": 5})
    project.plant("update-7", "hold")
    daemon = project.start()
    base = daemon.wait_for_status(lambda status: status["last_checkpoint"])["last_checkpoint"]
    with unreadable(base):
        project.release("update-7")
        daemon.wait_for(lambda: "waiting for the store" in daemon.output)
        assert "rolling back" not in daemon.output
    assert "damaged" not in daemon.finish()
    assert_same_weights(project.weights(), by_hand(10, size=120, leave_out=range(5, 9))[0])


def test_a_rollback_to_before_the_oldest_checkpoint_that_is_left_deletes_nothing(make_project):
    changes = {"data.train.size": 1020, "data.train.poisoned": [1010], "data.batch_size": 1}
    changes |= {"train.max_steps": 1020, "checkpoint": {"keep_last": 1, "keep_steps": [1002]}}
    project = make_project(changes | {"recovery": {"on_nonfinite": "fail", "rollback_steps": 9}})
    project.run("checkpoint.keep_steps=[1001, 1002]", expect=1)
    shutil.rmtree(project.checkpoints()[-1]["location"])
    output = project.run("recovery.on_nonfinite=rollback", expect=1)
    assert "no checkpoint up to step 1001 is intact" in output
    assert project.checkpoint_steps() == [1010, 1002]


def test_divergence_that_rollbacks_cannot_cure_fails(make_project):
    recovery = {"max_skips": 1, "max_rollbacks": 2}
    project = make_project({"data.train.poisoned": list(range(22)), "recovery": recovery})
    assert "2 rollbacks did not help" in project.run(expect=1)
    assert project.status()["last_error"]["kind"] == "divergence"


def test_pause_holds_the_run_until_someone_resumes_it(make_project):
    project = make_project(POISONED | STEP_LR | {"recovery.on_nonfinite": "pause"})
    daemon = project.start("train.max_steps=3")
    status = daemon.wait_for_status(lambda s: s["state"] == "paused" and s["last_checkpoint"])
    assert (status["step"], status["last_error"]["kind"]) == (1, "divergence")
    daemon.kill()
    daemon = project.start("train.max_steps=3")
    assert daemon.wait_for_state("paused")["step"] == 1
    daemon.post("resume")
    daemon.finish()
    assert_same_weights(project.weights(), by_hand(3, leave_out=[1])[0])


def test_fail_stops_with_the_cause_and_the_last_good_state(make_project):
    project = make_project(POISONED | STEP_LR | {"recovery.on_nonfinite": "fail"})
    assert "after step 1 the loss is nan" in project.run(expect=1)
    assert (project.status()["state"], project.status()["restarts"]) == ("failed", 0)
    assert_same_weights(project.weights(), by_hand(1)[0])


def test_ruined_weights_never_replace_a_good_checkpoint(make_project):
    checkpoint = {"checkpoint.every_steps": 1, "checkpoint.keep_last": 1}
    changes = {"optimizer._target_": "toy.RuinousAdam", "recovery.on_nonfinite": "fail"}
    project = make_project(changes | checkpoint)
    (project.folder / "ruin").touch()
    assert "model/first.weight are not finite" in project.run(expect=1)
    assert project.checkpoint_steps() == [4]
    assert_same_weights(project.weights(), train_by_hand(4)[0])


def test_an_fp16_overflow_is_not_divergence(make_project, uninterrupted):
    changes = {"train.precision": "fp16", "recovery.on_nonfinite": "fail", "data.batch_size": 1}
    changes |= {"optimizer.lr": 0.3, "train.max_steps": 30}
    project = make_project(changes)
    project.plant("update-20", "SIGTERM")
    assert "warning" not in project.run(expect=75) + project.run()
    assert project.status()["skipped_batches"] > 0
    assert_same_run(project, uninterrupted(changes))


def test_ruined_weights_are_still_refused_after_a_recovery_from_memory(make_project):
    changes = {"optimizer._target_": "toy.RuinousAdam", "checkpoint.every_steps": 1}
    project = make_project(changes | {"checkpoint.keep_last": 1, "train.max_steps": 5})
    (project.folder / "ruin").touch()
    project.plant("update-5", "hold")
    daemon = project.start()
    project.wait_until_reached("update-5")
    daemon.post("pause", expect=202, wait=0, body={"release": True})
    project.release("update-5")
    daemon.wait_for_status(lambda status: not status["workers"])
    daemon.post("resume")
    daemon.finish(1)
    assert project.checkpoint_steps() == [4]


def test_a_run_with_no_good_batch_does_not_count_as_finished(make_project):
    project = make_project({"data.train.poisoned": list(range(22)), "train.epochs": 1})
    assert "no batch had a finite loss" in project.run(expect=1)


@pytest.mark.slow
def test_a_rollback_to_a_checkpoint_from_before_an_accepted_change(make_project):
    changes = {"data.train.size": 120, "data.train.poisoned": [50], "checkpoint.keep_last": 9}
    project = make_project(changes | {"recovery.on_nonfinite": "rollback"})
    project.plant("update-5", "SIGTERM")
    project.run(expect=75)
    project.plant("update-6", "SIGTERM")
    project.run("optimizer.lr=0.02", "--accept-changes", expect=75)
    output = project.run("optimizer.lr=0.02")
    assert "rolling back to step 5" in output
    assert "4 batches were skipped" in output


@pytest.mark.parametrize("harm", [slow(None), "damaged"])
def test_a_rollback_never_needs_init_from_again(make_project, harm):
    changes = {"data.train.size": 120, "data.train.poisoned": [50], "init_from.path": "first.pt"}
    project = make_project(changes | {"recovery.on_nonfinite": "rollback"})
    torch.save(train_by_hand(0)[0], project.folder / "first.pt")
    project.plant("update-5", "SIGTERM")
    project.run("checkpoint.keep_last=1", expect=75)
    (project.folder / "first.pt").unlink()
    assert project.checkpoint_steps() == [5, 1]
    if harm:
        next(Path(project.checkpoints()[1]["location"]).rglob("batched/*")).write_bytes(b"")
        assert "no checkpoint up to step 1 is intact" in project.run(expect=1)
        assert 5 in project.checkpoint_steps()
    else:
        assert "rolling back to step 1" in project.run()
        expected, _ = train_by_hand(10, size=120, leave_out=range(1, 9))
        assert_same_weights(project.weights(), expected)
