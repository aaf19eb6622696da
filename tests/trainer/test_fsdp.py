"""FSDP2, and moving a checkpoint between rank counts and strategies."""

import json
from pathlib import Path

import pytest
import torch
import toy

from tests.harness import RANDOM, assert_same_run, assert_same_weights, needs_fsdp, slow
from tests.helpers.plain_loop import train_by_hand
from traind.core.catalog import read_manifest
from traind.daemon.records.opening import read_records
from traind.state.restore import SavedCheckpoint

pytestmark = needs_fsdp

DEEP = {
    "model._target_": "toy.Deep",
    "cluster.wrap": "Block",
    "ema": {"decay": 0.9, "warmup_steps": 0},
}
FSDP = {**DEEP, "cluster.strategy": "fsdp"}


def manifest_of(project):
    records = read_records(project.run_dir)
    return records.store, read_manifest(records.store, records.catalog.newest.id)


def tensor_state(project):
    saved = SavedCheckpoint(*manifest_of(project))
    state = saved.load_components(["model", "ema", "optimizer.default"])
    return {**state, "optimizer.default": state["optimizer.default"]["state"]}


def test_it_trains_as_a_plain_loop_does(make_project):
    """The last batch of an epoch has no micro-batch for the third rank, nor has validation."""
    project = make_project(
        {**FSDP, "cluster.ranks_per_node": 3, "data.micro_batch_size": 2, "train.clip_norm": 0.3}
    )
    project.change({"data.batch_size": 9, "train.max_steps": 9})
    project.run()

    averages = []

    def average(_step, optimizer):
        live = optimizer.param_groups[0]["params"][1].detach().clone()
        averages.append(0.9 * averages[-1] + 0.1 * live if averages else live)

    weights, history = train_by_hand(
        9, model=toy.Deep, batch_size=9, micro_batch_size=2, clip_norm=0.3, before_step=average
    )
    torch.testing.assert_close(dict(project.weights()), dict(weights))
    toy.Deep().load_state_dict(project.weights())
    for name in ("train/loss", "val/loss"):
        assert project.histories()[name]["values"] == pytest.approx(history[name], rel=1e-5)
    expected = 0.9 * averages[-1] + 0.1 * weights["first.weight"]
    torch.testing.assert_close(tensor_state(project)["ema"]["first.weight"], expected)


def test_ranks_may_use_different_weights_and_unused_ones_stay_as_they_are(make_project):
    changes = {"model._target_": "toy.Routed", "optimizer.weight_decay": 0.1}
    project = make_project({**changes, "cluster": {"strategy": "fsdp", "ranks_per_node": 2}})
    project.run()
    weights, _ = train_by_hand(
        10,
        model=toy.Routed,
        optimizer=lambda weights: torch.optim.Adam(weights, lr=0.01, weight_decay=0.1),
        micro_batch_size=3,
    )
    torch.testing.assert_close(dict(project.weights()), dict(weights))


@pytest.mark.parametrize("ranks", [slow(2), 3])
def test_it_resumes_exactly_from_memory_and_from_storage(make_project, uninterrupted, ranks):
    changes = {**RANDOM, **FSDP, "cluster.ranks_per_node": ranks}
    project = make_project({**changes, "checkpoint.every_steps": 2})
    project.plant("update-4", "SIGKILL", rank=ranks - 1)
    project.plant("update-7", "hold")
    assert "from memory" in project.start().preempt_at("update-7")

    _, manifest = manifest_of(project)
    for name in ("model/second.weight", "optimizer.default/state.first.weight.exp_avg"):
        pieces = manifest.tensors[name].pieces
        rows = [len(part) for part in torch.arange(16).chunk(ranks)]
        assert [piece.shape[0] for piece in pieces] == rows
        assert [Path(piece.file).parts[2] for piece in pieces] == [
            f"rank-{r}" for r in range(ranks)
        ]

    assert "resumed at step 7" in project.run()
    assert_same_run(project, uninterrupted(changes))
    assert_same_weights(tensor_state(project), tensor_state(uninterrupted(changes)))


def test_any_rank_count_and_strategy_restores_the_same_state(make_project):
    project = make_project({**RANDOM, **FSDP, "cluster.ranks_per_node": 2})
    project.plant("update-3", "hold")
    daemon = project.start()
    daemon.pause_at(3)
    daemon.kill()
    before = tensor_state(project)

    for number, (ranks, strategy) in enumerate([(3, "fsdp"), (2, "ddp"), (2, "fsdp"), (1, "fsdp")]):
        # An accepted change has the paused ranks write what they restored as a new checkpoint.
        daemon = project.start(
            f"cluster.ranks_per_node={ranks}",
            f"cluster.strategy={strategy}",
            f"train.clip_norm={number + 1}",
            "--accept-changes",
        )
        daemon.wait_for_state("paused")
        daemon.post("checkpoints")
        daemon.kill()
        platform = manifest_of(project)[1].origin.platform
        assert (platform["ranks"], project.checkpoint_steps()[0]) == (ranks, 3)
        assert_same_weights(tensor_state(project), before)


def test_meta_init_makes_the_same_weights_on_any_ranks_and_init_from_fills_them(make_project):
    changes = {**FSDP, "cluster.meta_init": True, "optimizer.lr": 0, "train.max_steps": 1}
    one, two = (make_project({**changes, "cluster.ranks_per_node": n}) for n in (1, 2))
    for project in (one, two):
        project.run()
    assert_same_weights(one.weights(), two.weights())
    assert one.weights()["blocks.0.layer.weight"].std() == pytest.approx(0.25 / 3**0.5, rel=0.15)

    given = toy.Deep().state_dict()
    tuned = make_project({**changes, "cluster.ranks_per_node": 2, "init_from.path": "given.pt"})
    torch.save(given, tuned.folder / "given.pt")
    tuned.run()
    assert_same_weights(tuned.weights(), given)
    torch.testing.assert_close(dict(tensor_state(tuned)["ema"]), dict(given))


def test_check_names_the_classes_to_wrap_and_makes_no_weights(make_project):
    project = make_project({**FSDP, "model._target_": "toy.Wide", "cluster.meta_init": True})
    assert "Block" in project.cli("check", project.file)
    error = project.cli("check", project.file, "cluster.wrap=" + json.dumps("blocks"), expect=2)
    assert "cluster.wrap" in error
    assert "Block, Dropout" in error
