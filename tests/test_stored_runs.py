"""Runs that format version 1 wrote. Every later release must open them whole.

Each is the harness's plain job, with a scale of 0.5 from step 2, a pin on that step's checkpoint,
an evaluation on request at step 3, and a preemption at step 6.
"""

import shutil
from pathlib import Path

import pytest
import torch

import traind
from tests.harness import needs_fsdp
from tests.plain_loop import train_by_hand

STORED = Path(__file__).with_name("stored") / "format-1"
RUNS = {
    "one-rank": {},
    "ddp": {"cluster.ranks_per_node": 2},
    "fsdp": {"cluster.ranks_per_node": 2, "cluster.strategy": "fsdp"},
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
