"""An interrupted run ends with the weights and the history of one that was not."""

import pytest

from tests.harness import RANDOM, assert_same_run, assert_same_weights, slow
from tests.helpers.plain_loop import train_by_hand

BATCH_ENDS = [0, 6, 12, 18, 22, 28, 34, 40, 44, 50, 56]


def batches(reads, first, last):
    """The samples of steps `first` to `last`, given the reads of a run with one process."""
    return sorted(reads[BATCH_ENDS[first - 1] : BATCH_ENDS[last]])


def config(ranks):
    return RANDOM | {"cluster.ranks_per_node": ranks, "data.num_workers": 1}


@pytest.mark.parametrize("ranks", [slow(1), slow(2), 3])
def test_sigterm_at_every_step_across_two_epoch_boundaries(make_project, uninterrupted, ranks):
    order = uninterrupted(RANDOM).reads
    project = make_project(config(ranks))
    for step in range(1, 10):
        project.plant(f"update-{step}", "hold")
        output = project.start().preempt_at(f"update-{step}")
        assert ("starting at step 0 " if step == 1 else f"resumed at step {step - 1} ") in output
        assert project.checkpoint_steps()[0] == step

        # Workers read ahead, but never behind.
        reads, still_to_come = project.take_reads(), batches(order, step, 10)
        assert set(batches(order, step, step)) <= set(reads)
        assert all(reads.count(index) <= still_to_come.count(index) for index in reads)
    assert "resumed at step 9 " in project.run()
    assert sorted(project.take_reads()) == batches(order, 10, 10)
    assert_same_run(project, uninterrupted(config(ranks)))
    assert project.histories()["val/loss"]["steps"] == [4, 8, 10]


@pytest.mark.parametrize("ranks", [slow(1), slow(2), 3])
def test_kill_9_replays_from_the_last_checkpoint(make_project, uninterrupted, ranks):
    project = make_project(config(ranks) | {"checkpoint.every_steps": 3})
    for held_at, saved, resumed_at in [(6, 3, None), (6, 3, 3), (9, 6, 3)]:
        project.plant(f"update-{held_at}", "hold")
        daemon = project.start()
        project.wait_until_reached(f"update-{held_at}")
        daemon.wait_for_status(lambda s, n=saved: (s["last_checkpoint"] or {}).get("step") == n)
        assert daemon.get("/v1/metrics/history", name="train/loss")["steps"] == [*range(1, held_at)]
        daemon.kill()
        assert resumed_at is None or f"resumed at step {resumed_at} " in daemon.output
    project.take_reads()
    assert "resumed at step 6 " in project.run()
    assert sorted(project.take_reads()) == batches(uninterrupted(RANDOM).reads, 7, 10)
    assert_same_run(project, uninterrupted(config(ranks)))


def test_an_interrupted_evaluation_starts_again_whole(make_project, uninterrupted):
    project = make_project(RANDOM)
    project.plant("load-val-4", "hold")
    project.start().preempt_at("load-val-4")
    assert project.take_reads("val") == [0, 1, 2, 3, 4, 5]
    assert "val/loss" not in project.status()["metrics"]

    # Now the signal comes with the last batch, so the evaluation completes and must not repeat.
    project.plant("update-5", "SIGTERM")
    project.run(expect=75)
    assert project.take_reads("val") == list(range(10))
    project.run()
    assert project.take_reads("val") == 2 * list(range(10))
    assert_same_run(project, uninterrupted(RANDOM))


def test_a_finished_run_exits_at_once_and_goes_on_when_it_is_made_longer(
    make_project, uninterrupted
):
    project = make_project(RANDOM | {"train.epochs": 1})
    project.run()
    before = project.checkpoints()
    project.plant("build", "raise", always=True)
    assert "finished at step 4" in project.run()
    assert project.checkpoints() == before
    project.remove_faults()
    assert "resumed at step 4 of 8" in project.run("train.epochs=2")
    assert "resumed at step 8 of 10" in project.run("train.epochs=5")
    assert_same_run(project, uninterrupted(RANDOM))


@pytest.mark.parametrize("ranks", [slow(1), 4])
def test_a_resume_on_another_rank_count_sees_each_sample_once(make_project, ranks):
    project = make_project({"data.shuffle": True, "train.epochs": 1, "cluster.ranks_per_node": 2})
    project.plant("update-2", "SIGTERM")
    project.run(expect=75)
    assert f"ranks: 2 -> {ranks}" in project.run(f"cluster.ranks_per_node={ranks}")
    assert sorted(project.take_reads()) == list(range(22))


def test_extra_state_that_an_interrupted_evaluation_changed(make_project, uninterrupted):
    changes = {"model._target_": "toy.Counting", "data.micro_batch_size": 2}
    project = make_project(changes)
    project.plant("load-val-4", "SIGTERM")
    project.run(expect=75)
    project.run()
    assert_same_run(project, uninterrupted(changes))


@pytest.mark.slow
def test_a_signal_in_each_micro_batch_of_an_accumulating_epoch(make_project):
    """Ten micro-batches an epoch, in windows of 4, 4 and 2. Each step is struck in a new one."""
    sizes = {"data.train.size": 20, "data.batch_size": 8, "data.micro_batch_size": 2}
    project = make_project(sizes | {"train.max_steps": 12})
    for step, micro_batch in enumerate([0, 4, 8, 1, 5, 9, 2, 6, 8, 3, 7], start=1):
        project.plant(f"load-train-{2 * micro_batch}", "SIGTERM")
        project.run(expect=75)
        assert project.checkpoint_steps()[0] == step
    project.run()
    assert project.take_reads() == 4 * list(range(20))
    expected, _ = train_by_hand(12, size=20, batch_size=8, micro_batch_size=2)
    assert_same_weights(project.weights(), expected)
