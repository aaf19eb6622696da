"""Streams, samplers and collate functions."""

from collections import Counter

import pytest

from tests.harness import assert_same_run, assert_same_weights, slow
from tests.helpers.plain_loop import train_by_hand

EPOCHS = {"train.max_steps": None, "train.epochs": 2}


def stream(kind, sizes, **options):
    return {"_target_": f"extras.{kind}", "sizes": sizes, **options}


def test_a_stream_trains_as_a_plain_loop_does(make_project):
    project = make_project({"data.train": stream("WholeStream", [22], noisy=False)})
    project.run()
    weights, history = train_by_hand(10)
    assert_same_weights(project.weights(), weights)
    assert project.histories()["val/loss"]["values"][:2] == pytest.approx(history["val/loss"])


@pytest.mark.parametrize("kind", [slow("Stream"), "StatefulStream"])
@pytest.mark.parametrize("workers", [slow(0), 2])
def test_streams_that_run_out_at_different_times_resume_exactly(
    make_project, uninterrupted, kind, workers
):
    changes = EPOCHS | {"data.train": stream(kind, [7, 19]), "cluster.ranks_per_node": 2}
    changes |= {"data.val": stream(kind, [8, 1], split="val"), "data.num_workers": workers}
    expected = uninterrupted(changes)
    assert Counter(expected.reads) == dict.fromkeys(range(26), 2)
    assert Counter(expected.take_reads("val")) == dict.fromkeys(range(9), 2)
    assert expected.status()["total_steps"] is None

    project = make_project(changes)
    project.plant("update-2", "SIGTERM")
    output = project.run(expect=75)
    used = {*range(6), *range(7, 13)}  # each rank's first six
    assert used <= set(project.take_reads())
    project.plant("update-3", "SIGTERM")  # rank 0 has just had its short last batch
    output += project.run(expect=75)
    reads = set(project.take_reads())
    assert {6, 13} <= reads
    assert reads & used == (used if kind == "Stream" else set())
    project.plant("update-6", "SIGTERM")
    project.plant("update-10", "SIGKILL")
    output += project.run(expect=75) + project.run()
    assert_same_run(project, expected)
    assert ("reads the epoch again up to its position: now 12" in output) == (kind == "Stream")


def test_traind_splits_a_stream_on_request_and_refuses_other_readers(make_project):
    changes = {"data.train": stream("WholeStream", [22]), "data.split_stream": True}
    project = make_project(EPOCHS | changes | {"cluster.ranks_per_node": 2})
    project.plant("update-2", "SIGTERM")
    project.run(expect=75)
    assert "workers that read the stream" in project.run("data.num_workers=1", expect=2)
    project.run()
    assert (project.status()["step"], project.status()["total_steps"]) == (8, 8)


@pytest.mark.parametrize("kind", ["weighted", slow("batches")])
def test_samplers_decide_the_epoch_for_all_ranks_and_resume_exactly(
    make_project, uninterrupted, kind
):
    weighted = {"_target_": "torch.utils.data.WeightedRandomSampler", "num_samples": 30}
    sampler = {"data.sampler": weighted | {"weights": [9, 1] + [0] * 20}}
    if kind == "batches":
        sampler = {"data.batch_sampler": {"_target_": "extras.Growing"}}
    changes = EPOCHS | sampler | {"cluster.ranks_per_node": 2}
    expected = uninterrupted(changes)
    counts = Counter(expected.reads)
    if kind == "weighted":
        assert (counts.total(), set(counts), counts[0] > 45) == (60, {0, 1}, True)
    else:
        assert counts == dict.fromkeys(range(22), 2)
    assert expected.status()["step"] == (10 if kind == "weighted" else 12)
    project = make_project(changes)
    project.plant("update-7", "SIGTERM")
    project.run(expect=75)
    project.run("data.num_workers=1")
    assert_same_run(project, expected)


def test_many_short_epochs_pass_through_the_same_workers(make_project):
    changes = {
        "data.train._target_": "extras.PidPoints",
        "data.num_workers": 2,
        "data.shuffle": True,
    }
    project = make_project(
        changes | {"train.epochs": 6, "train.max_steps": None, "eval.every_epochs": 3}
    )
    project.run()
    assert len(set((project.folder / "pids").read_text().split())) == 2
    assert project.histories()["val/loss"]["steps"] == [12, 24]


def test_a_stream_that_splits_over_workers_is_not_split_twice(make_project):
    one_cycle = {"_target_": "torch.optim.lr_scheduler.OneCycleLR", "max_lr": 0.1}
    project = make_project(
        EPOCHS
        | {"data.train": stream("WorkerStream", [28]), "data.split_stream": True}
        | {"data.num_workers": 2, "cluster.ranks_per_node": 2, "step": "extras.counting_step"}
        | {"scheduler": one_cycle | {"total_steps": "${total_steps}"}}
        | {"train.scheduler_interval": "step"}
    )
    project.run()
    assert sum(map(int, (project.folder / "trained").read_text().split())) == 2 * 28
    assert project.status()["step"] == project.status()["total_steps"] == 12
