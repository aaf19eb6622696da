"""Runs that format version 1 wrote. Every later release must open them whole.

Each of `RUNS` is the harness's plain job, with a scale of 0.5 from step 2, a pin on that step's
checkpoint, an evaluation on request at step 3, and a preemption at step 6. Each of `RICH` was
killed at step 4, rolled back to step 2 on request, and preempted at step 6. `INCIDENTS`
diverged at step 8 and went back; there its checkpoint of step 6 was found damaged, and it was
paused and stopped at step 7. `HALF` was preempted at step 6, and each of `CORRECTED` and
`SHIFTING` at the step that its test names.
"""

import json
import shutil
from pathlib import Path

import pytest
import torch
import toy

import traind
from tests.harness import RANDOM, STORED, needs_fsdp, slow
from tests.helpers.plain_loop import train_by_hand

RUNS = {
    "one-rank": {},
    "ddp": {"cluster.ranks_per_node": 2},
    "fsdp": {"cluster.ranks_per_node": 2, "cluster.strategy": "fsdp"},
}
SGD = {"_target_": "torch.optim.SGD", "lr": 0.1, "momentum": 0.9}
RICH = {
    "features": RANDOM
    | {
        "model._target_": "extras.WithFrozenTable",
        "model.dropout": 0,  # its masks depend on how torch was built
        "optimizer": SGD,
        "ema": {"decay": 0.9, "warmup_steps": 3},
        "hooks": [{"_target_": "extras.Diary"}],
        "checkpoint.best": [{"metric": "val/loss", "mode": "min"}],
    },
    "stream": {
        "optimizer": SGD,
        "data.train": {"_target_": "extras.StatefulStream", "sizes": [60]},
        "data.num_workers": 1,
    },
}
INCIDENTS = {
    "step": "extras.probing_step",
    "probes": {"every_steps": 2},
    "data.train": {"_target_": "toy.Points", "size": 120, "poisoned": [50]},
    "recovery": {"on_nonfinite": "rollback", "rollback_steps": 2},
    "checkpoint.every_steps": 3,
    "cluster": {"nodes": "1:2", "address": "127.0.0.1", "node_name": "a", "join_seconds": 0},
}
HALF = {"train.precision": "fp16"}
SHIFTING = {
    "model._target_": "shifting.Memory",
    "optimizer._target_": "shifting.without_first_layer",
    "hooks": [{"_target_": "shifting.AddsFirstLayer"}],
    "data.sampler": {"_target_": "shifting.Reshuffled"},
    "train.max_steps": 16,
}
CORRECTED = {
    "complex": {
        "model._target_": "shifting.Fourier",
        "ema": {"decay": 0.9, "warmup_steps": 0},
        "data.val.noisy": True,
        "data.test": {"_target_": "toy.Points", "split": "val", "size": 10, "noisy": True},
    },
    "language": {
        "model": {"_target_": "language.model"},
        "step": None,
        "data.train": {"_target_": "language.Texts", "labelled": [3, 32, 4, 32] * 4},
        "data.val": None,
        "data.batch_size": 4,
        "data.micro_batch_size": 1,
        "optimizer": SGD,
        "train.max_steps": 4,
    },
    "fsdp-bf16": {
        "model._target_": "toy.Deep",
        "train.precision": "bf16",
        "optimizer": SGD,
        "cluster": {"ranks_per_node": 2, "strategy": "fsdp", "wrap": "Block"},
    },
}


def halve(step, optimizer):
    optimizer.param_groups[0]["lr"] = 0.005 if step >= 2 else 0.01


@pytest.mark.parametrize("name", ["one-rank", "ddp", pytest.param("fsdp", marks=needs_fsdp)])
def test_it_is_read_and_resumed(make_project, name):
    project = make_project(RUNS[name])
    shutil.copytree(STORED / name, project.run_dir)
    run = traind.Client(project.run_dir)
    assert (run.status().state, run.status().step, run.lr().scale) == ("preempted", 6, 0.5)
    assert [(each.step, each.pinned) for each in run.checkpoints()] == [(6, False), (2, True)]
    project.cli("verify", project.run_dir)

    output = project.run()
    assert "resumed at step 6" in output
    assert "damaged" not in output
    assert "is lost" not in output
    weights, history = train_by_hand(10, before_step=halve)
    # Close and not equal, since another processor may have trained the first steps.
    torch.testing.assert_close(dict(project.weights()), dict(weights))
    assert run.history("train/loss").values == pytest.approx(history["train/loss"], rel=1e-5)
    assert run.history("val/loss").steps == [3, 4, 8, 10]


@pytest.mark.parametrize("name", RICH)
def test_one_with_more_kinds_of_state_ends_as_a_new_run_does(make_project, uninterrupted, name):
    """This also holds the seeds and the data order to what they were."""
    project = make_project(RICH[name])
    shutil.copytree(STORED / name, project.run_dir)
    project.cli("verify", project.run_dir)
    output = project.run()
    assert "resumed at step 6" in output
    assert "damaged" not in output
    assert "is lost" not in output
    expected = uninterrupted(RICH[name])
    close = {"rtol": 1e-3, "atol": 1e-4}
    torch.testing.assert_close(dict(project.weights()), dict(expected.weights()), **close)
    histories = project.histories()
    for metric, history in expected.histories().items():
        assert histories[metric]["steps"] == history["steps"]
        assert histories[metric]["values"] == pytest.approx(history["values"], rel=1e-3)


def test_one_that_had_incidents_keeps_its_detour_its_probes_and_its_damage(make_project):
    project = make_project(INCIDENTS)
    shutil.copytree(STORED / "incidents", project.run_dir)
    assert (project.status()["state"], project.status()["step"]) == ("stopped", 7)
    assert project.cli("verify", project.run_dir, expect=1).count("DAMAGED") == 1
    project.plant("update-9", "hold")
    daemon = project.start()
    project.wait_until_reached("update-9")
    labels = daemon.get("/v1/probes/2")["probes"]["train/labels"]["counts"]
    assert labels["1"] == toy.Points(120).y[6:12].sum()
    project.release("update-9")
    assert "step 6, this run leaves out the data from there to sample 54" in daemon.finish()
    expected, _ = train_by_hand(10, size=120, leave_out=range(6, 9))
    torch.testing.assert_close(dict(project.weights()), dict(expected))


def test_one_in_half_precision_keeps_its_scaler(make_project):
    project = make_project(HALF)
    shutil.copytree(STORED / "half", project.run_dir)
    assert "resumed at step 6" in project.run()
    manifest = json.loads(Path(project.checkpoints()[0]["location"], "manifest.json").read_text())
    assert manifest["state"]["scaler"]["_growth_tracker"] == 10


def test_one_whose_state_had_changed_its_form_resumes(make_project, uninterrupted):
    project = make_project(SHIFTING)
    shutil.copytree(STORED / "shifting", project.run_dir)
    output = project.run()
    assert "resumed at step 14" in output
    assert "an earlier traind" not in output
    expected = uninterrupted(SHIFTING).weights()
    torch.testing.assert_close(dict(project.weights()), dict(expected), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(
    ("name", "step", "corrections"),
    [
        ("complex", 6, ["averages complex weights", "draw other random numbers"]),
        slow("language", 2, ["weighted by their tokens"]),
        pytest.param("fsdp-bf16", 3, ["added in float32"], marks=[needs_fsdp, *slow().marks]),
    ],
)
def test_one_whose_numbers_were_wrong_is_told_so(make_project, name, step, corrections):
    project = make_project(CORRECTED[name])
    shutil.copytree(STORED / name, project.run_dir)
    output = project.run()
    assert f"resumed at step {step}" in output
    assert output.count("an earlier traind began this run") == len(corrections)
    assert all(correction in output for correction in corrections)
