"""Neither a rollback, nor a copy or a move of the run, nor a stray flag costs work in silence."""

import csv
import io
import json
import re
import shutil
import subprocess

import pytest
from prometheus_client.parser import text_string_to_metric_families

import traind
from tests.harness import ENDLESS, RANDOM, assert_same_run, slow
from traind.core.errors import TraindError

BUGGY = RANDOM | {"step": "buggy.step", "hooks": [{"_target_": "buggy.Clock"}]}
BUGGY |= {"train.max_steps": 22, "checkpoint.every_steps": 3, "checkpoint.keep_last": 2}


def listed(project):
    return [(each["step"], each["set_aside"]) for each in project.checkpoints()]


@pytest.mark.parametrize(
    ("bug_from", "changes"),
    [
        (18, {}),
        slow(0, {}),
        slow(18, {"data.train.size": 1200}),
        slow(18, {"recovery.on_nonfinite": "rollback", "recovery.rollback_steps": 2}),
        slow(18, {"recovery.max_rollbacks": 0}),
        slow(18, {"cluster.ranks_per_node": 2}),
    ],
)
def test_when_rollbacks_do_not_help_the_run_stands_where_it_got_to_and_goes_on_once_mended(
    make_project, uninterrupted, bug_from, changes
):
    project = make_project(BUGGY | changes)
    project.plant("update-17", "SIGTERM")
    project.run(expect=75)
    client, before = traind.Client(project.run_dir), project.histories()["train/loss"]
    pinned = client.pin(client.checkpoints()[0].id).checkpoint
    (project.folder / "bug").write_text(str(bug_from))
    furthest = max(bug_from, 17)

    assert f"The run stands at step {furthest}" in project.run(expect=1)
    status = client.status()
    assert (status.state, status.step, status.skipped_batches) == ("failed", furthest, 0)
    assert listed(project)[0] == (furthest, False)
    assert pinned in [each.id for each in client.checkpoints() if not each.set_aside]
    assert client.history("train/loss").values[:17] == before["values"]
    assert client.history("train/loss").steps[-1] == furthest

    (project.folder / "bug").unlink()
    assert "warning" not in project.run()
    assert_same_run(project, uninterrupted(BUGGY | changes))
    assert not any(each.set_aside for each in client.checkpoints())


def test_what_a_rollback_sets_aside_is_listed_exported_and_returned_to(make_project, uninterrupted):
    project = make_project(BUGGY | {"recovery.on_nonfinite": "rollback"})
    (project.folder / "bug").write_text("17")
    project.plant("update-16", "hold")
    daemon, client = project.start(), traind.Client(project.run_dir)
    project.wait_until_reached("update-16")
    project.plant("update-2", "hold")  # the ranks have to replay from the start
    project.release("update-16")
    project.wait_until_reached("update-2")
    assert listed(project) == [(17, True), (15, True)]
    furthest = client.checkpoints()[0].id
    client.pin(furthest)
    project.plant("update-9", "hold")
    project.release("update-2")
    project.wait_until_reached("update-9")
    daemon.wait_for_status(lambda status: (status["last_checkpoint"] or {}).get("step") == 6)
    daemon.kill()

    assert listed(project) == [(6, False), (3, False), (17, True), (15, True)]
    assert "pinned, set aside" in project.cli("checkpoints", project.run_dir)
    assert "would alter the training" in project.run("optimizer.lr=0.5", expect=2)
    project.cli("export", project.run_dir, project.folder / "w.pt", "--checkpoint", furthest)
    (project.folder / "bug").unlink()
    client.rollback(furthest)
    assert listed(project) == [(17, False), (15, False)]
    assert client.history("train/loss").steps == list(range(1, 18))
    project.run()
    assert_same_run(project, uninterrupted(BUGGY))


def test_fail_saves_no_half_step_of_two_optimizers(make_project):
    sgd = {"_target_": "torch.optim.SGD", "lr": 0.1}
    optimizers = {
        "chaser": {"optimizer": sgd, "params": r"^a\.", "loss": "chase"},
        "settler": {"optimizer": sgd, "params": r"^b\.", "loss": "settle"},
    }
    changes = {"model._target_": "extras.Pair", "step": "buggy.pair_step", "optimizer": None}
    changes |= {"optimizers": optimizers, "hooks": BUGGY["hooks"], "checkpoint.every_steps": 2}
    project = make_project(changes | {"recovery.on_nonfinite": "fail"})
    (project.folder / "bug").write_text("2")
    assert "step 2 is saved" in project.run(expect=1)
    assert [(each["step"], each["reason"]) for each in project.checkpoints()] == [(2, "steps")]
    assert project.status()["skipped_batches"] == 0


def test_a_copy_of_a_live_run_is_another_run_and_a_moved_one_loses_nothing(make_project):
    project = make_project(ENDLESS | {"checkpoint.every_steps": 1, "checkpoint.keep_last": 9})
    project.plant("update-4", "hold")
    daemon, original = project.start(), traind.Client(project.run_dir)
    daemon.pause_at(4)
    original.scale_lr(0.5)
    first = original.checkpoints()[-1].id
    original.pin(first)

    branch = project.folder / "branch"
    subprocess.run(["cp", "-a", project.run_dir, branch], check=True)
    project.cli("rollback", branch, first)
    assert "no daemon" in project.cli("stop", branch, expect=1)
    assert [each.step for each in traind.Client(branch).checkpoints()] == [1]
    assert (original.status().state, project.checkpoint_steps()) == ("paused", [4, 3, 2, 1])

    moved = project.run_dir.rename(project.folder / "moved")
    with pytest.raises(TraindError, match="has vanished"):
        traind.Client(moved).checkpoint()
    assert "has vanished" in daemon.finish(1)
    assert not project.run_dir.exists()
    moved.rename(project.run_dir)
    assert (original.lr().scale, original.checkpoints()[-1].pinned) == (0.5, True)

    entry = next(f for f in (project.store / "journal").iterdir() if '"scale"' in f.read_text())
    entry.unlink()
    assert f"has a gap: {entry} is missing" in project.run(expect=1)
    with pytest.raises(TraindError, match="has a gap"):
        original.unpin(first)
    daemon = project.start("--accept-changes")
    daemon.wait_for_state("paused")
    daemon.post("stop")
    assert "goes on without what is lost" in daemon.finish()
    original.unpin(first)


def test_a_change_that_no_step_would_use_is_refused_whatever_the_flag(make_project, uninterrupted):
    project = make_project()
    shutil.copytree(uninterrupted({}).run_dir, project.run_dir)
    before = project.checkpoints()
    output = project.run("optimizer.lr=0.5", "--accept-changes", expect=2)
    assert "no step would be trained" in output
    assert project.checkpoints() == before


def test_so_it_is_if_only_the_last_evaluation_is_left(make_project):
    project = make_project()
    project.plant("update-4", "SIGTERM")
    project.run(expect=75)
    changed = ("train.max_steps=4", "optimizer.lr=0.5", "--accept-changes")
    assert "no step would be trained" in project.run(*changed, expect=2)


@pytest.mark.slow
def test_after_a_rollback_only_the_changes_that_were_accepted_are(make_project):
    changes = {"data.train.size": 120, "data.train.poisoned": [50], "checkpoint.keep_last": 9}
    project = make_project(changes | {"recovery.on_nonfinite": "rollback"})
    project.plant("update-5", "SIGTERM")
    project.run(expect=75)
    project.plant("load-train-54", "hold")  # the first sample after the rollback's detour
    daemon = project.start("optimizer.lr=0.02", "--accept-changes")
    project.wait_until_reached("load-train-54")
    daemon.wait_for(lambda: listed(project) == [(5, False), (8, True)])
    daemon.kill()
    assert "would alter the training" in project.run("optimizer.lr=0.03", expect=2)

    project.plant("update-7", "hold")
    daemon = project.start("optimizer.lr=0.02")
    project.wait_until_reached("update-7")
    code = project.folder / "toy.py"
    code.write_text(code.read_text().replace("return len(self.x)", "return len(self.x) - 1"))
    project.processes("traind-rank")[0].kill()
    assert "would alter the training" in daemon.finish(1)


def spent(daemon):
    families = text_string_to_metric_families(daemon.http.get(f"{daemon.url}/metrics").text)
    family = next(each for each in families if each.name == "traind_spent_seconds")
    return {sample.labels["activity"]: sample.value for sample in family.samples}


def test_answers_are_right_and_users_text_stays_text(make_project):
    names = ["a\r=1+1", "val\n2026-01-01 00:00:00,000 ERROR forged", "=x"]
    hooks = [{"_target_": "toy.Logs", "names": names, "value": 1}, {"_target_": "buggy.Forger"}]
    project = make_project(ENDLESS | {"hooks": hooks})
    for step in (2, 6):
        project.plant(f"update-{step}", "hold")
    (project.folder / "forge").touch()
    daemon, client = project.start(), traind.Client(project.run_dir)
    project.wait_until_reached("update-2")
    readings = [spent(daemon)]
    project.release("update-2")
    daemon.wait_for(lambda: readings.append(spent(daemon)) or daemon.status()["step"] == 5)
    assert client.status().restarts == 1

    project.wait_until_reached("update-6")
    evaluation, pause = client.evaluate(wait=0), client.pause(release=True, wait=0)
    project.release("update-6")
    paused = daemon.wait_for_command(pause.model_dump())
    assert "freed the device" in daemon.wait_for_command(evaluation.model_dump())["error"]
    assert paused["checkpoint"] == client.checkpoint().checkpoint == client.checkpoints()[0].id

    readings.append(spent(daemon))
    daemon.kill()
    daemon = project.start()
    daemon.wait_for_state("paused")
    readings.append(spent(daemon))
    assert json.loads(project.cli("stop", project.run_dir, "--json"))["checkpoint"]
    for activity in readings[0]:
        seconds = [reading[activity] for reading in readings]
        assert seconds == sorted(seconds), activity

    log = project.cli("logs", project.run_dir)
    for shown in (log, project.daemons[0].output, project.cli("status", project.run_dir)):
        assert "forged" in shown
        assert not re.search(r"^2026-01-01", shown, re.MULTILINE)
    assert project.cli("logs", project.run_dir, "--rank", "0") == ""
    assert "takes val or test" in project.cli("eval", project.file, "--split", "train", expect=2)
    command = [project.daemons[0].process.args[0], "metrics", project.run_dir, "--csv"]
    table = subprocess.run(command, capture_output=True, check=True).stdout.decode()
    header, *rows = csv.reader(io.StringIO(table, newline=""))
    assert {names[0], names[1], "'=x"} < set(header)
    assert [len(row) for row in rows] == [len(header)] * 6
