"""State that changes its form as it trains resumes exactly, or is refused at its first snapshot."""

import pytest
import schedulefree
import torch
import toy

from tests.harness import assert_same_run, assert_same_weights, needs_fsdp, slow

GROWING = {
    "model._target_": "shifting.Growing",
    "optimizer._target_": "shifting.without_second_layer",
    "hooks": [{"_target_": "shifting.Grows"}, {"_target_": "shifting.AddsSecondLayer"}],
    "data.sampler": {"_target_": "shifting.Reshuffled"},
    "data.micro_batch_size": 2,
    "ema": {"decay": 0.9, "warmup_steps": 0},
    "train.max_steps": 18,
    "checkpoint.every_steps": 1,
}


@pytest.mark.parametrize("ranks", [slow(1), 2])
def test_buffers_weights_groups_and_a_sampler_that_change(make_project, uninterrupted, ranks):
    changes = GROWING | {"cluster.ranks_per_node": ranks}
    project = make_project(changes)
    project.plant("update-7", "raise")
    project.plant("update-14", "SIGTERM")
    assert "resumed at step 6 of 18 from memory" in project.run(expect=75)
    assert "resumed at step 14 " in project.run()
    assert_same_run(project, uninterrupted(changes))
    assert project.weights()["shifts"].shape == (2, 2)


def test_a_change_that_no_resume_could_repeat_ends_the_run_at_once(make_project):
    hooks = [{"_target_": "shifting.Does", "what": "add a layer"}]
    project = make_project({"hooks": hooks, "checkpoint.every_steps": 1})
    assert "model.extra.weight belongs to a layer that was added" in project.run(expect=2)
    assert project.checkpoint_steps() == [1]


@needs_fsdp
def test_a_hooks_sharded_state_comes_back_from_memory_and_from_the_store(
    make_project, uninterrupted
):
    changes = {"cluster": {"strategy": "fsdp", "ranks_per_node": 2}, "checkpoint.every_steps": 1}
    changes["hooks"] = [{"_target_": "shifting.Trail"}]
    project = make_project(changes)
    project.plant("update-4", "raise")
    project.plant("update-7", "SIGTERM")
    assert "resumed at step 3 of 10 from memory" in project.run(expect=75)
    project.run()
    assert_same_run(project, uninterrupted(changes))


def test_a_schedule_free_optimizer_is_evaluated_and_exported_in_eval_mode(make_project):
    project = make_project({"optimizer._target_": "schedulefree.AdamWScheduleFree"})
    project.plant("load-val-4", "SIGTERM")
    project.run(expect=75)
    project.run()

    torch.manual_seed(0)
    model, points, val = toy.Net(), toy.Points(), toy.Points(10, "val")
    optimizer = schedulefree.AdamWScheduleFree(model.parameters(), lr=0.01)
    optimizer.train()
    for batch in (3 * list(zip(points.x.split(6), points.y.split(6), strict=True)))[:10]:
        optimizer.zero_grad()
        model.loss(*batch)["loss"].backward()
        optimizer.step()
    optimizer.eval()
    assert_same_weights(project.weights(), model.state_dict())
    loss = model.loss(val.x, val.y)["loss"].item()
    assert project.status()["metrics"]["val/loss"] == pytest.approx(loss, rel=1e-6)
    assert f"{loss:.3f}"[:-1] in project.cli("eval", project.file)
