import re

import pytest

from tests.harness import ENDLESS, RANDOM, slow
from traind.cli.drill import Stretch
from traind.core.config.loading import load_config


def drill(project, expect):
    (scratch := project.folder / "scratch").mkdir()
    output = project.cli("drill", project.file, "--steps=15", "--scratch", scratch, expect=expect)
    assert list(scratch.iterdir()) == []
    assert not project.run_dir.exists()
    return output


def test_a_sound_job_is_exact(make_project):
    changes = {"cluster.ranks_per_node": 2, "checkpoint.store": "real"}
    project = make_project(ENDLESS | RANDOM | changes)
    output = drill(project, 0)
    assert output.count("survived") == 3
    assert "exact: all state and metrics agree bit for bit, up to step 15" in output
    assert not (project.folder / "real").exists()


@pytest.mark.parametrize(
    ("changes", "verdict", "step"),
    [
        slow({"data.train._target_": "toy.PrivatePoints", "data.train.seed": 1}, "loses state", 4),
        ({"model._target_": "toy.Forgetful"}, "loses state", 4),
        slow({"data.train._target_": "toy.PrivatePoints"}, "not repeatable", 1),
    ],
    ids=["private generator", "unsaved counter", "unseeded generator"],
)
def test_an_unsound_job_is_told_where_and_why(make_project, changes, verdict, step):
    output = drill(make_project(ENDLESS | changes), 1)
    assert re.search(rf"^{verdict}.* first differ at step {step}, in:", output, re.MULTILINE)
    assert "metric train/loss" in output
    assert "model/" in output
    assert "Likely causes" in output


def test_it_copies_as_late_as_the_real_run_would(make_project, tmp_path):
    project = make_project({"checkpoint.overlap": "weights"})
    overrides = Stretch(project.file, [], tmp_path / "run", 4)._overrides
    assert load_config(project.file, overrides).settings.checkpoint.overlap == "weights"


def test_a_mistake_in_the_config_is_no_verdict(make_project):
    assert "model.widht" in drill(make_project({"model.widht": 3}), 2)
