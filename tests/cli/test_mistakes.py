"""A user's mistake: exit 2, the file, the key and the cause, and nothing harmed."""

import json
import shutil

import pytest
import torch
import toy

from tests.harness import RANDOM, assert_same_run, assert_same_weights
from tests.helpers.plain_loop import train_by_hand

COSINE = {
    "scheduler": {
        "_target_": "torch.optim.lr_scheduler.CosineAnnealingLR",
        "T_max": "${total_steps}",
    },
    "train.scheduler_interval": "step",
}


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def preempted_at(project, step):
    project.plant(f"update-{step}", "SIGTERM")
    project.run(expect=75)
    return project


def test_mistakes_leave_a_run_directory_as_it_was(make_project):
    project = preempted_at(make_project(), 3)
    before = contents(project.run_dir)
    (project.folder / "broken.py").write_text("import absent_library\n")
    for arguments, expected in [
        (["data.batch_sise=4"], "data.batch_sise: unknown key; did you mean 'batch_size'?"),
        (["optimizer.lr=0.5", "seed=3"], "optimizer.lr: 0.01 -> 0.5\n  |   seed: (default) -> 3"),
        (["--accept-changes", "step=broken.step"], "step: importing broken failed: ModuleNotFound"),
        (["--accept-changes", "model.widht=3"], "model.widht: toy.Net has no such argument"),
        (["--accept-changes", "model.width=3"], "model: it does not fit the checkpoint at step 3"),
    ]:
        output = project.run(*arguments, expect=2)
        assert str(project.file) in output
        assert expected in output
        assert "trainer/" not in output
        assert contents(project.run_dir) == before


def test_a_mistake_in_a_new_run_leaves_no_directory(make_project):
    project = make_project({"optimizer.lr": "abc", "cluster.ranks_per_node": 2})
    line = project.file.read_text().splitlines().index("  lr: abc") + 1
    assert f"run.yaml:{line}: optimizer.lr: toy.Adam needs a number" in project.run(expect=2)
    assert not project.run_dir.parent.exists()


def test_batchnorm_on_a_last_batch_of_one_names_drop_last(make_project):
    project = make_project({"model.norm": True, "data.train.size": 19})
    assert "set data.drop_last to true" in project.run(expect=2)
    project.run("data.drop_last=true", "--accept-changes")
    assert project.status()["step"] == 10


def test_free_keys_may_change_and_the_store_moves_with_its_run(make_project, uninterrupted):
    project = preempted_at(make_project(RANDOM), 3)
    elsewhere = project.folder / "else where"
    free = ["data.num_workers=1", "checkpoint.keep_last=1", "recovery.max_restarts=0"]
    assert "resumed at step 3 " in project.run(*free, f"checkpoint.store={elsewhere}")
    assert project.checkpoints()[0]["location"].startswith(str(elsewhere))
    assert_same_run(project, uninterrupted(RANDOM))


def test_the_store_alone_is_enough_and_a_lost_one_is_not_taken_for_empty(
    make_project, uninterrupted
):
    project = preempted_at(make_project(RANDOM | {"checkpoint.store": "kept"}), 5)
    run_id = project.status()["run_id"]
    (project.folder / "kept").rename(project.folder / "unmounted")
    assert "missing or empty" in project.run(expect=1)
    (project.folder / "unmounted").rename(project.folder / "kept")
    shutil.rmtree(project.run_dir)
    assert "resumed at step 5 " in project.run()
    assert project.status()["run_id"] == run_id
    assert_same_run(project, uninterrupted(RANDOM))

    shutil.rmtree(project.run_dir)
    hook = "hooks=[{_target_: extras.Diary}]"
    evaluated = json.loads(project.cli("eval", project.file, hook, "--json"))
    assert evaluated["val/loss"] == uninterrupted(RANDOM).status()["metrics"]["val/loss"]
    assert (project.folder / "hooks").read_text().startswith("diary val before_run 10")
    assert "the run finished at step 10" in project.run()
    assert_same_run(project, uninterrupted(RANDOM))


def test_accepted_optimizer_settings_really_apply(make_project):
    project = preempted_at(make_project(), 5)
    project.run("optimizer.lr=0.002", "optimizer.weight_decay=0.1", "--accept-changes")

    def change(step, optimizer):
        if step == 5:
            optimizer.param_groups[0].update(lr=0.002, weight_decay=0.1)

    assert_same_weights(project.weights(), train_by_hand(10, before_step=change)[0])


def test_a_longer_run_rebuilds_a_schedule_that_depends_on_its_length(make_project):
    project = make_project(COSINE)
    project.run()
    assert "${total_steps}: 10 -> 20" in project.run("train.max_steps=20", expect=2)
    project.run("train.max_steps=20", "--accept-changes")
    cosine = [
        0.005 * (1 + torch.tensor(step / 20 * torch.pi).cos().item()) for step in range(10, 20)
    ]
    assert project.histories()["lr/default"]["values"][10:] == pytest.approx(cosine, rel=1e-4)


def test_a_schedule_that_cannot_be_rebuilt_is_refused_by_name(make_project):
    plateau = {"_target_": "torch.optim.lr_scheduler.ReduceLROnPlateau"}
    project = make_project({"scheduler": plateau, "train.scheduler_interval": "epoch"})
    output = preempted_at(project, 5).run("optimizer.lr=0.1", "--accept-changes", expect=2)
    assert "ReduceLROnPlateau cannot be advanced to step 5" in output


def test_a_dataset_of_another_length_is_a_change(make_project):
    project = preempted_at(make_project({"train.max_steps": None, "train.epochs": 3}), 5)
    code = project.folder / "toy.py"
    code.write_text(code.read_text().replace("size=22", "size=36"))
    assert "len(data.train): 22 -> 36" in project.run(expect=2)
    project.take_reads()
    assert "resumed at step 5 of 16" in project.run("--accept-changes")
    assert project.take_reads() == [*range(6, 36), *range(36)]
    assert project.status()["step"] == 16


def test_accepted_class_weights_are_not_overwritten_by_saved_ones(make_project):
    weight = {"_target_": "torch.tensor", "_args_": [[1.0, 1.0]]}
    loss = {"_target_": "torch.nn.CrossEntropyLoss", "weight": weight}
    project = preempted_at(make_project({"step": None, "criterion": loss}), 4)
    net, points = toy.Net(), toy.Points()
    net.load_state_dict(project.weights())
    project.run("criterion.weight._args_.0=[1.0, 9.0]", "--accept-changes")
    expected = torch.nn.CrossEntropyLoss(torch.tensor([1.0, 9.0]))(net(points.x[:6]), points.y[:6])
    assert project.histories()["train/loss"]["values"][4] == pytest.approx(expected.item())


def test_text_from_the_environment_is_never_stored_and_numbers_are_compared(make_project):
    project = make_project({"data.train.token": "${env:HUB_TOKEN}", "optimizer.lr": "${env:LR}"})
    project.environment |= {"HUB_TOKEN": "first-secret", "LR": "1e-2"}
    preempted_at(project, 3)
    project.environment |= {"HUB_TOKEN": "second-secret", "LR": "0.02"}
    assert "optimizer.lr: 0.01 -> 0.02" in project.run(expect=2)
    project.environment["LR"] = "0.01"
    printed = project.run() + project.cli("check", project.file)
    stored = b"".join(filter(None, contents(project.run_dir).values()))
    assert b"${env:HUB_TOKEN}" in stored
    assert b"-secret" not in stored + printed.encode()


def test_a_store_with_someone_elses_files_is_refused(make_project):
    project = make_project({"checkpoint.store": "."})
    theirs = project.folder / "checkpoints" / "20240501-120000" / "rank-0" / "model.pt"
    theirs.parent.mkdir(parents=True)
    theirs.write_text("precious")
    assert "has files that are not traind's" in project.run(expect=2)
    assert theirs.read_text() == "precious"


def test_samples_of_unequal_shape_name_the_collate_key(make_project):
    project = make_project({"data.train._target_": "toy.Ragged", "data.num_workers": 1})
    for output in (project.run(expect=2), project.cli("check", project.file, expect=2)):
        assert "data.collate: the samples cannot be stacked" in output
        assert "Traceback" not in output
