"""The examples, shortened."""

import runpy
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch

from tests.harness import EXTRAS, assert_same_weights
from traind.core.errors import UsageError

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def example(make_project):
    def prepare(name):
        project = make_project(preload=EXTRAS)
        ignore = shutil.ignore_patterns("runs")
        shutil.copytree(EXAMPLES / name, project.folder, ignore=ignore, dirs_exist_ok=True)
        return project

    return prepare


SHORT = ("api.port=0", "train.threads=1")


@pytest.mark.slow
def test_digits(example):
    project = example("digits")
    project.run(*SHORT, "train.epochs=6")
    assert project.status()["best"][0]["value"] > 0.95


@pytest.mark.slow
def test_gan(example):
    project = example("gan")
    project.run(*SHORT, "train.epochs=2")
    metrics = project.status()["metrics"]
    assert metrics["val/on_target"] > 0.25  # points spread evenly over the ring's disc: 0.14
    assert metrics["train/loss"] == pytest.approx(
        metrics["train/loss/critic"] + metrics["train/loss/generator"]
    )


def test_lightning_gets_the_weights_that_its_own_trainer_does(example):
    import lightning

    project = example("lightning")
    project.run(*SHORT, "train.epochs=3", "data.shuffle=false")
    code = runpy.run_path(str(project.folder / "wines.py"))
    torch.manual_seed(0)
    module = code["Classifier"](width=32, lr=1e-2)
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar"], False)
    trainer = lightning.Trainer(max_epochs=3, accelerator="cpu", num_sanity_val_steps=0, **quiet)
    trainer.fit(
        module, *(torch.utils.data.DataLoader(code["wines"](s), 16) for s in ("train", "val"))
    )
    assert_same_weights(project.weights(), module.state_dict())
    metrics = project.status()["metrics"]
    for name in ("loss", "accuracy"):
        assert metrics[f"val/{name}"] == pytest.approx(
            trainer.callback_metrics[name].item(), rel=1e-5
        )
    assert metrics["train/entropy"] == metrics["train/loss"]

    wines = project.folder / "wines.py"
    wines.write_text(
        wines.read_text() + "\n    def on_before_backward(self, loss):\n        pass\n"
    )
    assert "LightningModule: on_before_backward" in project.cli("check", project.file, expect=2)


@pytest.mark.slow
def test_distilgpt2_keeps_its_tied_weights(example):
    from transformers import AutoConfig, AutoModelForCausalLM

    from traind.trainer.build.pretrained.sources import fetch

    try:
        original = safetensors.torch.load_file(fetch("hf://distilbert/distilgpt2"))
    except UsageError as error:
        pytest.skip(f"needs Hugging Face: {error}")
    project = example("distilgpt2")
    short = ["train.max_steps=3", "eval.every_steps=1", "data.val.limit=4", "warmup.steps=1"]
    project.run(*SHORT, *short, "init_from={path: 'hf://distilbert/distilgpt2', strict: false}")
    losses = project.histories()["val/loss"]["values"]
    assert losses[-1] < losses[0]
    project.cli("export", project.run_dir, out := project.folder / "tuned.safetensors")
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained("distilbert/distilgpt2"))
    model.load_state_dict(tuned := safetensors.torch.load_file(out), strict=True)
    assert model.lm_head.weight is model.transformer.wte.weight
    assert torch.equal(tuned["lm_head.weight"], tuned["transformer.wte.weight"])
    assert (
        0
        < (tuned["transformer.wte.weight"] - original["transformer.wte.weight"]).abs().max()
        < 1e-3
    )
    shutil.rmtree(project.folder / "runs")  # a gigabyte
