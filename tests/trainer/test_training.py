"""traind trains what a hand-written loop trains."""

import pytest
import torch
import toy
from torch.optim import lr_scheduler

from tests.harness import RANDOM, assert_same_run, assert_same_weights, slow
from tests.helpers.plain_loop import train_by_hand

SCHEDULERS = "torch.optim.lr_scheduler"


def values(project, name):
    return project.histories()[name]["values"]


def test_one_rank_equals_a_plain_loop_bit_for_bit(make_project):
    project = make_project(
        {
            "model.norm": True,
            "data.micro_batch_size": 4,
            "train.clip_norm": 0.2,
            "train.max_steps": None,
            "train.epochs": 3,
            "train.scheduler_interval": "step",
            "scheduler": {"_target_": f"{SCHEDULERS}.CosineAnnealingLR", "T_max": "${total_steps}"},
        }
    )
    project.run()
    weights, history = train_by_hand(
        12,
        model=lambda: toy.Net(norm=True),
        micro_batch_size=4,
        clip_norm=0.2,
        scheduler=lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, 12),
    )
    assert_same_weights(project.weights(), weights)
    histories = project.histories()
    assert histories["train/loss"]["steps"] == list(range(1, 13))
    assert histories["train/loss"]["values"] == history["train/loss"]
    assert histories["lr/default"]["values"] == history["lr/default"]
    assert histories["val/loss"]["steps"] == [4, 8, 12]
    assert histories["val/loss"]["values"] == pytest.approx(history["val/loss"], rel=1e-6)
    assert max(histories["train/grad_norm"]["values"]) > 0.2
    first_epoch = sum(l * n for l, n in zip(history["train/loss"], [6, 6, 6, 4], strict=False)) / 22  # noqa: E741
    assert histories["epoch/loss"]["values"][0] == pytest.approx(first_epoch)


@pytest.mark.parametrize(("ranks", "micro"), [slow(2, None), (3, 1)])
def test_several_ranks_equal_a_plain_loop_though_the_last_batch_leaves_one_idle(
    make_project, ranks, micro
):
    project = make_project(
        {
            "cluster.ranks_per_node": ranks,
            "data.train.size": 20,
            "data.micro_batch_size": micro,
            "step": None,
            "criterion": {"_target_": "torch.nn.CrossEntropyLoss"},
            # Unlike Adam, SGD shows a gradient that has the wrong scale.
            "optimizer": {"_target_": "torch.optim.SGD", "lr": 0.3, "momentum": 0.9},
            "train.max_steps": 8,
        }
    )
    project.run()
    weights, history = train_by_hand(
        8, size=20, optimizer=lambda parameters: torch.optim.SGD(parameters, 0.3, momentum=0.9)
    )
    torch.testing.assert_close(project.weights(), weights, rtol=1e-5, atol=1e-6)
    assert values(project, "train/loss") == pytest.approx(history["train/loss"], rel=1e-5)
    assert values(project, "val/loss") == pytest.approx(history["val/loss"], rel=1e-5)
    assert sorted(project.take_reads()) == sorted(2 * list(range(20)))
    assert sorted(project.take_reads("val")) == sorted(2 * list(range(10)))


def test_each_epoch_uses_every_sample_once_in_a_new_order(uninterrupted):
    reads = uninterrupted(RANDOM).reads
    assert sorted(reads[:22]) == sorted(reads[22:44]) == list(range(22))
    assert list(range(22)) != reads[:22] != reads[22:44]


def test_workers_evaluations_and_checkpoints_do_not_change_the_result(make_project, uninterrupted):
    extras = {"data.num_workers": 2, "eval.every_steps": 3, "checkpoint.every_steps": 1}
    project = make_project(RANDOM | extras)
    project.run()
    assert_same_weights(project.weights(), uninterrupted(RANDOM).weights())
    assert project.histories()["val/loss"]["steps"] == [3, 4, 6, 8, 9, 10]


def test_the_seed_decides_the_run(make_project, uninterrupted):
    project = make_project(RANDOM | {"seed": 1})
    project.run()
    assert project.take_reads() != uninterrupted(RANDOM).reads
    assert not torch.equal(*(p.weights()["last.bias"] for p in (project, uninterrupted(RANDOM))))


@pytest.mark.parametrize(
    ("config", "by_hand"),
    [
        (
            {
                "_target_": f"{SCHEDULERS}.SequentialLR",
                "milestones": [2],
                "schedulers": [
                    {"_target_": f"{SCHEDULERS}.LinearLR", "total_iters": 2},
                    {"_target_": f"{SCHEDULERS}.ExponentialLR", "gamma": 0.5},
                ],
            },
            lambda o: lr_scheduler.SequentialLR(
                o,
                [lr_scheduler.LinearLR(o, total_iters=2), lr_scheduler.ExponentialLR(o, 0.5)],
                [2],
            ),
        ),
        (
            {"_target_": f"{SCHEDULERS}.ReduceLROnPlateau", "patience": 1, "threshold": 0.9},
            lambda o: lr_scheduler.ReduceLROnPlateau(o, patience=1, threshold=0.9),
        ),
    ],
    ids=["nested", "plateau"],
)
def test_schedules_by_epoch_follow_torch_across_a_resume(make_project, config, by_hand):
    changes = {"scheduler": config, "train.scheduler_interval": "epoch", "train.max_steps": 20}
    project = make_project(changes)
    project.plant("update-8", "SIGTERM")
    project.run(expect=75)
    project.run()
    weights, history = train_by_hand(20, scheduler=by_hand, interval="epoch")
    assert values(project, "lr/default") == history["lr/default"]
    assert len(set(history["lr/default"])) > 1
    assert_same_weights(project.weights(), weights)


def test_an_optimizer_that_needs_a_closure(make_project):
    lbfgs = {"_target_": "torch.optim.LBFGS", "lr": 0.1, "max_iter": 3}
    project = make_project({"optimizer": lbfgs, "train.max_steps": 2})
    project.run()
    project.run("train.max_steps=3")

    torch.manual_seed(0)
    net, points = toy.Net(), toy.Points()
    optimizer = torch.optim.LBFGS(net.parameters(), lr=0.1, max_iter=3)
    for x, y in list(zip(points.x.split(6), points.y.split(6), strict=True))[:3]:

        def closure(x=x, y=y):
            optimizer.zero_grad()
            loss = net.loss(x, y)["loss"]
            loss.backward()
            return loss.item()

        optimizer.step(closure)
    assert_same_weights(project.weights(), net.state_dict())


def test_tied_unused_and_per_rank_state_survive_a_resume(make_project, uninterrupted):
    changes = {"model._target_": "toy.Awkward", "cluster.ranks_per_node": 2, "data.train.size": 20}
    changes |= {"optimizer.weight_decay": 0.1}
    project = make_project(changes)
    project.plant("update-5", "SIGTERM")
    project.run(expect=75)
    project.run()
    assert_same_run(project, uninterrupted(changes))
    torch.manual_seed(0)
    assert torch.equal(project.weights()["unused.weight"], toy.Awkward().unused.weight)


def test_lazy_modules_train_on_two_ranks(make_project):
    model = {"_target_": "torch.nn.LazyLinear", "out_features": 2}
    loss = {"_target_": "torch.nn.CrossEntropyLoss"}
    project = make_project(
        {"model": model, "step": None, "criterion": loss, "cluster.ranks_per_node": 2}
    )
    project.run()
    assert project.weights()["weight"].shape == (2, 4)
    assert values(project, "val/loss")[-1] < values(project, "val/loss")[0]


def test_a_cold_start_resumes_exactly_in_the_config_folder_with_the_same_hash_seed(
    make_project, uninterrupted
):
    project = make_project(RANDOM | {"model._target_": "toy.Chatty"})
    project.plant("update-5", "SIGTERM")
    output = project.run(expect=75)
    project.cold = True
    (line,) = {line for line in (output + project.run()).splitlines() if line.startswith("hash")}
    assert line.endswith(f"in {project.folder}")
    assert_same_run(project, uninterrupted(RANDOM))
