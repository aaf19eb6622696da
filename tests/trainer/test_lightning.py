"""A `LightningModule` under our loop, judged against Lightning's own `Trainer`."""

import ast
import shutil
from collections import defaultdict

import idioms
import lightning
import lit
import pytest
import torch
import toy

from tests.harness import EXTRAS, STORED, assert_same_weights, needs_fsdp
from tests.helpers.in_process import run
from traind.core.config.loading import load_config
from traind.core.progress import Progress
from traind.trainer.features.lightning.collected import Collected
from traind.trainer.features.lightning.stand_in import StandIn

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")
OWN_STEPS = {"step": None, "optimizer": None}
MODULE = OWN_STEPS | {"model._target_": "lit.Module", "train.max_steps": None, "train.epochs": 3}
OF_TRAINING = ["by_index", "precision", "recall", "stacked", "stack_size", "batches"]
OF_VALIDATION = ["val_loss", "val_by_index", "seen", "val_size"]


class Recorder(lightning.Callback):
    """It keeps Lightning's values under the names that they have in a run of ours."""

    def __init__(self):
        self.history = defaultdict(list)

    def on_train_batch_end(self, trainer, *_):
        names = {"loss": "loss", "accuracy": "accuracy_step", "by_step": "by_step"}
        self._note(trainer, "train", names)

    def on_validation_end(self, trainer, _):
        self._note(trainer, "val", {name: name for name in OF_VALIDATION})

    def on_train_epoch_start(self, trainer, _):
        if trainer.current_epoch:
            self.on_train_end(trainer, _)

    def on_train_end(self, trainer, _):
        names = {name: name for name in [*OF_TRAINING, "by_step_total"]}
        names |= {name: f"{name}_epoch" for name in ("train_loss", "accuracy")}
        self._note(trainer, "epoch", names)

    def _note(self, trainer, prefix, names):
        for ours, theirs in names.items():
            self.history[f"{prefix}/{ours}"].append(trainer.callback_metrics[theirs].item())


def fit(module=None, epochs=3, **options):
    """The module after Lightning has trained it, and what it logged."""
    torch.manual_seed(0)
    recorder = Recorder()
    quiet = ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"]
    trainer = lightning.Trainer(
        **dict.fromkeys(quiet, False),
        **({"max_steps": 10} if module else {"max_epochs": epochs, "callbacks": [recorder]}),
        accelerator="cpu",
        num_sanity_val_steps=0,
    )
    trained = module() if module else lit.Module(**options)
    sets = toy.Points(), toy.Points(10, "val")
    trainer.fit(trained, *(torch.utils.data.DataLoader(each, 6) for each in sets))
    return trained, dict(recorder.history)


def assert_close(history, expected):
    for name, values in expected.items():
        assert history[name] == pytest.approx(values, rel=1e-5), name


def values_of(project):
    return {name: history["values"] for name, history in project.histories().items()}


def test_it_logs_and_trains_as_in_lightning_and_resumes_exactly(make_project, build):
    project = make_project(MODULE, EXTRAS)
    for point in ("load-val-7", "load-train-7"):  # in a validation, then in the middle of an epoch
        project.plant(point, "SIGTERM")
        project.run(expect=75)
    assert 4 < project.status()["step"] < 8
    assert "warning" not in project.run()

    module, expected = fit()
    assert_close(values_of(project), expected)
    torch.testing.assert_close(dict(project.weights()), dict(module.state_dict()))
    uninterrupted = build(MODULE)
    assert values_of(project) == run(uninterrupted)
    assert_same_weights(project.weights(), uninterrupted.task.model.state_dict())


@pytest.mark.parametrize(
    ("monitor", "interval"),
    [
        *((name, "epoch") for name in ("loss", "train_loss", "train_loss_step", "val_loss")),
        *((name, "epoch") for name in ("accuracy_epoch", "stacked", "seen", "absent")),
        *((name, "step") for name in ("loss", "train_loss_step")),
    ],
)
def test_a_scheduler_follows_the_value_that_lightning_gives_it(build, monitor, interval):
    job = build(MODULE | {"model.monitor": monitor, "model.interval": interval})
    run(job)
    module, _ = fit(monitor=monitor, interval=interval)
    assert job.task.model.plateau.given == pytest.approx(module.plateau.given, rel=1e-5)


@pytest.mark.parametrize(
    "form", ["list and one", "list and dict", "two lists", "dict in a list", "no scheduler"]
)
def test_each_form_that_configure_optimizers_may_return(build, form):
    job = build(MODULE | {"model.form": form})
    run(job)
    assert_same_weights(job.task.model.state_dict(), fit(form=form)[0].state_dict())


def test_neither_a_skipped_batch_nor_one_that_shapes_lazy_layers_is_collected(build):
    changes = {"data.train.poisoned": [7], "data.micro_batch_size": 3, "model.lazy": True}
    history = run(build(MODULE | changes | {"recovery.on_nonfinite": "skip"}))
    assert history["epoch/stack_size"] == [6, 6, 6]
    assert history["epoch/batches"] == [6, 12, 18]
    assert history["epoch/by_step_total"] == [16, 16, 16]
    assert torch.tensor(history["epoch/stacked"]).isfinite().all()


def test_an_average_collects_for_itself(build):
    job = build(MODULE | {"ema": {"decay": 1e-9}, "model.monitor": "val_loss"})
    history = run(job)
    assert_close(history, {f"val_ema/{name}": history[f"val/{name}"] for name in OF_VALIDATION})
    assert job.task.model.plateau.given == history["val/val_loss"]


def test_the_trainer_knows_a_rank_on_a_second_machine(make_project, monkeypatch, capsys):
    monkeypatch.setenv("LOCAL_RANK", "1")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    group = type("Group", (), {"rank": 3, "size": 4})
    trainer = StandIn(load_config(make_project().file), group, Progress())
    assert (trainer.global_rank, trainer.local_rank, trainer.num_devices) == (3, 1, 2)
    trainer.should_stop = True
    assert "should_stop has no effect" in capsys.readouterr().out


def test_only_changed_attributes_are_saved_and_one_that_cannot_be_is_named(capsys):
    module, other = lit.Module(), lit.Module(monitor="changed")
    collected = Collected({"model": module})
    module.losses += [torch.ones(2), torch.zeros(3, 1)]
    module.inner.handle = object()
    Collected({"model": other}).load_state_dict(collected.state_dict(), None)
    torch.testing.assert_close(other.losses, module.losses)
    assert other.hparams.monitor == "changed"
    assert "model.inner.handle" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["ddp", pytest.param("fsdp", marks=needs_fsdp)])
def test_two_ranks_resume_and_count_each_sample_once(make_project, strategy):
    """With 19 and 8 samples, the second rank has no part in either set's last batch."""
    changes = {"cluster": {"ranks_per_node": 2, "strategy": strategy}, "train.epochs": 2}
    project = make_project(MODULE | changes | {"data.train.size": 19, "data.val.size": 8}, EXTRAS)
    project.plant("load-val-1", "SIGTERM")
    project.run(expect=75)
    project.run()
    expected = {"epoch/by_step_total": [19, 19], "epoch/stack_size": [3.5, 3.5]}
    assert_close(values_of(project), expected | {"val/seen": [8, 8], "val/val_size": [4, 4]})
    ranks = set(map(ast.literal_eval, (project.folder / "ranks").read_text().splitlines()))
    assert ranks == {(0, 0, 2, 0), (1, 1, 2, 1)}
    assert "val/seen" in project.cli("eval", project.file)


@pytest.mark.slow
def test_a_module_that_keeps_times_passes_the_drill(make_project):
    project = make_project(MODULE, EXTRAS)
    assert "exact" in project.cli("drill", project.file)


def test_a_stored_run_resumes_and_is_told_of_the_correction(make_project):
    project = make_project(OWN_STEPS | {"model._target_": "idioms.counting_module"}, EXTRAS)
    shutil.copytree(STORED / "lightning", project.run_dir)
    output = project.run()
    assert "resumed at step 4" in output
    assert "may differ from here on: a LightningModule's logged values" in output
    assert values_of(project)["val/seen"] == [10, 10, 10]
    module, _ = fit(idioms.counting_module)
    torch.testing.assert_close(dict(project.weights()), dict(module.state_dict()))
