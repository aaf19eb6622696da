"""Each feature against its formula or a plain loop, and all of them across interruptions."""

import base64
import io
import json
import math
from pathlib import Path

import extras
import pytest
import safetensors.torch
import torch
import toy
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.harness import EXTRAS, RANDOM, assert_same_run, assert_same_weights, slow
from tests.helpers.plain_loop import train_by_hand

SCHEDULERS = "torch.optim.lr_scheduler"
EVERYTHING = RANDOM | {
    "cluster.ranks_per_node": 2,
    "data.batch_size": 8,
    "data.num_workers": 1,
    "data.test": {"_target_": "toy.Points", "split": "test!", "size": 7},
    "train.precision": "fp16",
    "train.max_steps": 14,
    "train.scheduler_interval": "epoch",
    "scheduler": {"_target_": f"{SCHEDULERS}.ReduceLROnPlateau", "patience": 0, "threshold": 0.9},
    "warmup": {"steps": 2, "kind": "cosine", "eta_min": 1e-4},
    "param_groups": [{"match": "^first", "lr": 0.02, "warmup": {"steps": 6}}],
    "batchnorm.momentum": {"milestones": [1, 3]},
    "ema": {"decay": 0.9, "warmup_steps": 3},
    "hooks": [{"_target_": "extras.Diary"}],
    "checkpoint.best": [{"metric": "val_ema/loss", "mode": "min"}],
}


def values(project, name):
    return project.histories()[name]["values"]


def exported(project, *options):
    project.cli("export", project.run_dir, project.folder / "out.safetensors", *options)
    return safetensors.torch.load_file(project.folder / "out.safetensors")


def test_all_features_at_once_survive_every_kind_of_interruption(make_project, uninterrupted):
    project = make_project(EVERYTHING)
    for point in ("update-1", "load-val-4", "update-5"):
        project.plant(point, "hold")
        project.start().preempt_at(point)
    project.plant("update-8", "SIGKILL", rank=1)
    project.plant("update-11", "hold")
    daemon = project.start()
    project.wait_until_reached("update-11")
    daemon.kill()
    project.run()

    expected = uninterrupted(EVERYTHING)
    assert_same_run(project, expected)
    assert {"test/loss", "test_ema/loss", "diary/calls"} <= project.histories().keys()
    assert len(set(values(project, "lr/default/1")[2:])) > 1
    assert project.status()["best"] == expected.status()["best"]
    final = [
        json.loads(Path(p.checkpoints()[0]["location"], "manifest.json").read_text())
        for p in (project, expected)
    ]
    assert {"ema", "scaler", "hook.0", "scheduler.default"} <= final[0]["state"].keys()
    assert final[0]["state"] == final[1]["state"]
    sums = [
        {n: [p["checksum"] for p in t["pieces"]] for n, t in m["tensors"].items()} for m in final
    ]
    assert sums[0] == sums[1]


def test_the_average_follows_its_formula_and_is_evaluated_and_exported(make_project):
    changes = {"model.norm": True, "ema": {"decay": 0.8, "warmup_steps": 3}}
    project = make_project(changes | {"data.train.poisoned": [7]})
    project.plant("update-3", "SIGTERM")
    project.run(expect=75)
    project.run("train.max_steps=5")

    def live(steps):
        return train_by_hand(steps, model=lambda: toy.Net(norm=True), leave_out=[1, 5])[0]

    average = live(0)
    for update in range(1, 6):
        decay = 0.8 * (1 - math.exp(-update / 3))
        average = {
            name: decay * average[name] + (1 - decay) * now if now.is_floating_point() else now
            for name, now in live(update).items()
        }
    torch.testing.assert_close(exported(project, "--ema"), dict(average))
    assert_same_weights(project.weights(), live(5))
    net, val = toy.Net(norm=True).eval(), toy.Points(10, "val")
    net.load_state_dict(average)
    loss = net.loss(val.x, val.y)["loss"].item()
    assert values(project, "val_ema/loss")[-1] == pytest.approx(loss, rel=1e-5)

    # `eval` builds no optimizer: this one could not be built.
    again = json.loads(project.cli("eval", project.file, "optimizer._target_=no.such", "--json"))
    assert again == {name: values(project, name)[-1] for name in again}
    assert {"val/loss", "val_ema/loss"} <= again.keys()


def test_the_best_and_the_milestones_outlast_pruning_and_restarts(make_project):
    best = [{"metric": "val/loss", "mode": "max"}, {"metric": "val/loss", "mode": "min"}]
    policy = {"best": best, "keep_last": 1, "keep_steps": [6], "keep_every_epochs": 3}
    project = make_project(
        {"checkpoint": policy | {"metadata": {"by": "é"}}, "train.max_steps": 18}
    )
    project.plant("update-9", "SIGTERM")
    project.run(expect=75)
    project.run()
    losses = values(project, "val/loss")
    assert losses == sorted(losses, reverse=True)
    assert project.checkpoint_steps() == [18, 12, 6, 4]
    assert [(b["step"], b["value"]) for b in project.status()["best"]] == [
        (4, losses[0]),
        (18, losses[-1]),
    ]
    assert_same_weights(exported(project, "--checkpoint", "best:val/loss"), train_by_hand(4)[0])
    manifest = json.loads(Path(project.checkpoints()[0]["location"], "manifest.json").read_text())
    assert manifest["metadata"] == {"by": "é"}


def test_a_best_checkpoint_that_a_rollback_cannot_bring_back_is_named(make_project):
    best = [{"metric": "val/loss", "mode": "min"}]
    project = make_project({"checkpoint": {"best": best, "keep_last": 1, "keep_steps": [6]}})
    project.run()
    assert project.checkpoint_steps() == [10, 6]
    project.cli("rollback", project.run_dir, project.checkpoints()[1]["id"])
    refusal = project.cli("export", project.run_dir, "out.pt", "--checkpoint=best", expect=1)
    assert "step 4 was best by val/loss, but its checkpoint is gone" in refusal


def test_hooks_run_in_order_and_an_epoch_starts_once(make_project):
    hooks = [{"_target_": "extras.Diary", "name": name, "_priority_": -ord(name)} for name in "ab"]
    test = {"_target_": "toy.Points", "size": 3}
    project = make_project({"hooks": hooks, "train.max_steps": 2, "data.test": test})
    project.plant("update-1", "SIGTERM")
    project.run(expect=75)
    project.run()
    lines = (project.folder / "hooks").read_text().splitlines()
    assert [line[0] for line in lines] == ["b", "a"] * (len(lines) // 2)
    assert [line[2:] for line in lines[::2]] == [
        *(
            "train before_run 0",
            "train before_epoch 0",
            "train before_step 0",
            "train after_step 1",
        ),
        *("train before_run 1", "train before_step 1", "train after_step 2"),
        *(
            "val before_epoch 2",
            *2 * ["val before_step 2", "val after_step 2"],
            "val after_epoch 2",
        ),
        *("test before_epoch 2", "test before_step 2", "test after_step 2", "test after_epoch 2"),
        "train after_run 2",
    ]


@pytest.mark.parametrize("ranks", [slow(1), 2])
def test_named_optimizers_take_turns_and_all_resume(make_project, ranks):
    sgd = {"_target_": "torch.optim.SGD", "lr": 0.1, "momentum": 0.5}
    decay = {"_target_": f"{SCHEDULERS}.ExponentialLR", "gamma": 0.5}
    optimizers = {
        "chaser": {"params": r"^a\.", "loss": "chase", "optimizer": sgd, "scheduler": decay},
        "settler": {"params": r"^b\.", "loss": "settle", "optimizer": sgd | {"lr": 0.05}},
    }
    project = make_project(
        {"model._target_": "extras.Pair", "step": "extras.pair_step", "optimizer": None}
        | {"optimizers": optimizers, "train.scheduler_interval": "step"}
        | {"cluster.ranks_per_node": ranks}
    )
    project.run("train.max_steps=2")
    project.run("train.max_steps=4")

    torch.manual_seed(0)
    pair, totals = extras.Pair(), []
    chaser = torch.optim.SGD(pair.a.parameters(), 0.1, momentum=0.5)
    settler = torch.optim.SGD(pair.b.parameters(), 0.05, momentum=0.5)
    for x in toy.Points().x.split(6):
        totals.append(0)
        for optimizer, name in [(chaser, "chase"), (settler, "settle")]:
            pair.zero_grad()
            (loss := pair.losses(x)[name]).backward()
            optimizer.step()
            totals[-1] += loss.item()
        chaser.param_groups[0]["lr"] *= 0.5
    tolerance = 0 if ranks == 1 else 1e-6
    torch.testing.assert_close(project.weights(), pair.state_dict(), rtol=0, atol=tolerance)
    assert values(project, "train/loss") == pytest.approx(totals, rel=1e-5)
    assert project.status()["lr"] == {"chaser": [0.1 / 16], "settler": [0.05]}


def test_whole_set_metrics_count_each_sample_once_on_three_ranks(make_project):
    f1 = {"_target_": "torchmetrics.F1Score", "task": "binary"}
    metrics = {
        "f1": {"metric": f1, "inputs": ["guess", "y"]},
        "flipped": {"metric": dict(f1), "inputs": ["guess", "y"], "postprocess": "extras.flipped"},
        "recall": {"ratio": ["hits", "positives"]},
        "iou": {"ratio": ["both", "either"]},
        "labels": {"metric": {"_target_": "extras.Labels"}, "inputs": ["y"]},
    }
    changes = {"eval_step": "extras.predictions", "metrics": metrics, "data.val.size": 23}
    project = make_project(changes | {"cluster.ranks_per_node": 3, "train.max_steps": 5}, EXTRAS)
    project.run()

    from sklearn.metrics import f1_score, jaccard_score, recall_score

    net, val = toy.Net(), toy.Points(23, "val")
    net.load_state_dict(project.weights())
    guess = net(val.x).argmax(1)
    expected = {
        "val/f1": f1_score(val.y, guess),
        "val/flipped": f1_score(val.y, 1 - guess),
        "val/recall": recall_score(val.y, guess),
        "val/iou": jaccard_score(val.y, guess, average="macro"),
        "val/labels": int("".join(map(str, val.y.tolist())), 2),
    }
    assert {name: values(project, name)[-1] for name in expected} == pytest.approx(expected)


def test_probes_are_gathered_served_and_shown_in_tensorboard(make_project):
    changes = {"step": "extras.probing_step", "probes": {"every_steps": 3}, "tensorboard": True}
    changes["ema"] = {}
    project = make_project(changes | {"cluster.ranks_per_node": 2, "checkpoint.every_steps": 3})
    for _ in range(2):  # steps 4 and 5 are replayed
        project.plant("update-6", "hold")
        daemon = project.start()
        project.wait_until_reached("update-6")
        daemon.wait_for_status(lambda status: status["last_checkpoint"])
        steps = daemon.get("/v1/probes")["steps"]
        probes = daemon.get("/v1/probes/3")["probes"]
        assert daemon.http.get(f"{daemon.url}/v1/probes/2").status_code == 404
        daemon.kill()
    assert steps == [{"step": 3, "modes": ["train"]}, {"step": 4, "modes": ["val", "val_ema"]}]
    ones = int(toy.Points().y[12:18].sum())
    assert probes["train/labels"]["counts"] == {"0": 6 - ones, "1": ones}
    assert probes["train/labels"]["shares"]["1"] == ones / 6
    assert sum(probes["train/inputs"]["histogram"]["counts"]) == 24
    assert probes["train/note"]["texts"] == ["<b>rank 0</b>", "<b>rank 1</b>"]
    square, clip = (
        Image.open(io.BytesIO(base64.b64decode(probes[name]["media"][0]["base64"])))
        for name in ("train/square", "train/clip")
    )
    assert (list(square.tobytes()), clip.n_frames) == ([0, 255, 128, 64], 3)
    assert {"True", "False"} == set((project.folder / "probing").read_text().split())

    project.run()
    events = EventAccumulator(str(project.run_dir / "tensorboard"), {"images": 0}).Reload()
    losses = events.Scalars("train/loss")
    assert [event.step for event in losses] == list(range(1, 11))
    assert [event.value for event in losses] == pytest.approx(values(project, "train/loss"))
    assert [event.step for event in events.Images("train/square/0")] == [3, 6, 9]
    assert {"train/inputs", "val/inputs", "val_ema/inputs"} == set(events.Tags()["histograms"])
    assert "train/note" in events.Tags()["tensors"]
    for rank in (0, 1):
        (log,) = project.run_dir.glob(f"nodes/*/rank-{rank}.log")
        assert {line.split()[-1] for line in log.read_text().splitlines()} == {str(rank)}


@pytest.mark.slow
def test_compiled_and_plain_runs_load_each_others_checkpoints(make_project):
    project = make_project(RANDOM | {"train.compile": {"backend": "aot_eager"}})
    project.environment["TORCH_LOGS"] = "graph_code"
    assert "TRACED GRAPH" in project.run("train.max_steps=3")
    toy.Net(norm=True).load_state_dict(project.weights(), strict=True)
    assert "TRACED GRAPH" not in project.run("train.max_steps=6", "train.compile=false")
    assert "resumed at step 6 " in project.run()


def test_the_report_counts_parameters_and_operations(make_project):
    project = make_project({"model.norm": True, "batchnorm.freeze": True})
    report = json.loads(project.cli("report", project.file, "--json"))
    assert report["modules"][:2] == [
        {"name": "first", "trainable": 80, "frozen": 0},
        {"name": "norm", "trainable": 0, "frozen": 32},
    ]
    assert report["forward_flops"] == 2 * 6 * (4 * 16 + 16 * 16 + 16 * 2)
    assert report["backward_flops"] == 2 * report["forward_flops"] - 2 * 6 * 4 * 16
    assert report["host_bytes"] > report["state_bytes"] > 4 * (report["trainable"] + 32)


def test_modes_and_frozen_weights_that_hooks_set_outlast_evaluations_and_resumes(make_project):
    changes = {"hooks": [{"_target_": "extras.Thawing"}], "model.dropout": 0.5}
    project = make_project(changes | {"cluster.ranks_per_node": 2})
    project.plant("update-2", "SIGTERM")
    project.run(expect=75)
    project.run()

    def thaw(step, optimizer):
        for weight in optimizer.param_groups[0]["params"][:2]:
            weight.requires_grad_(step >= 4)

    expected, _ = train_by_hand(10, before_step=thaw)
    torch.testing.assert_close(project.weights(), expected, rtol=1e-4, atol=1e-5)
