"""Features against their formulas, with the real loop in this process."""

import json
import math
import re
import sys
from pathlib import Path

import jsonschema
import pytest
import torch
import toy
import yaml

from tests.harness import assert_same_weights
from tests.helpers.in_process import run
from tests.helpers.plain_loop import train_by_hand
from traind.core.config import describe
from traind.core.config.loading import load_config
from traind.core.config.reader import dotted, read_file
from traind.core.errors import UsageError
from traind.core.progress import Progress
from traind.trainer.build.features import prepare_batchnorm
from traind.worker.best import note_records

ROOT = Path(__file__).parents[2]
SCHEDULERS = "torch.optim.lr_scheduler"


def by_step(scheduler):
    return {"scheduler": scheduler, "train.scheduler_interval": "step"}


@pytest.mark.parametrize(
    ("changes", "formula"),
    [
        (
            by_step({"_target_": f"{SCHEDULERS}.ExponentialLR", "gamma": 0.5})
            | {"warmup": {"steps": 4}},
            lambda t: 0.01 * (t / 4 if t < 4 else 0.5 ** (t - 4)),
        ),
        (
            {"warmup": {"steps": 5, "kind": "cosine", "eta_min": 0.001}},
            lambda t: 0.001 + 0.009 * (1 - math.cos(math.pi * min(t, 5) / 5)) / 2,
        ),
        (
            by_step({"_target_": f"{SCHEDULERS}.PolynomialLR", "total_iters": 10, "power": 0.9}),
            lambda t: 0.01 * (1 - t / 10) ** 0.9,
        ),
        (
            by_step(
                {
                    "_target_": "traind.schedulers.milestones_with_floor",
                    "milestones": [2, 4, 6],
                    "floor": 5e-5,
                }
            ),
            lambda t: max(0.01 * 0.1 ** min(t // 2, 3), 5e-5),
        ),
        (
            by_step({"_target_": f"{SCHEDULERS}.ExponentialLR", "gamma": 0.9})
            | {"param_groups": [{"match": ".", "warmup": {"steps": 5}}]},
            lambda t: 0.01 * 0.9**t * min(1, (t + 1) / 5) ** 4,
        ),
        (
            {"param_groups": [{"match": ".", "warmup": {"steps": 3, "frozen": True}}]},
            lambda t: 0.01 * (t >= 3),
        ),
    ],
    ids=["linear", "cosine", "polynomial", "floor", "backbone", "frozen"],
)
def test_learning_rates_follow_their_formulas_and_are_really_used(build, changes, formula):
    job = build(changes)
    assert run(job)["lr/default"] == pytest.approx([formula(t) for t in range(10)])
    expected, _ = train_by_hand(
        10, before_step=lambda t, o: o.param_groups[0].update(lr=formula(t))
    )
    torch.testing.assert_close(job.task.model.state_dict(), expected)


def test_parameter_groups(build):
    groups = [{"match": r"\.bias$", "weight_decay": 0}, {"match": ["^first", "^last"], "lr": 0.1}]
    job = build({"param_groups": groups, "optimizer.weight_decay": 0.2})
    run(job)

    def by_hand(parameters):
        first, first_bias, second, second_bias, last, last_bias = parameters
        biases = {"params": [first_bias, second_bias, last_bias], "weight_decay": 0}
        listed = [biases, {"params": [first, last], "lr": 0.1}, {"params": [second]}]
        return torch.optim.Adam(listed, 0.01, weight_decay=0.2)

    assert_same_weights(job.task.model.state_dict(), train_by_hand(10, optimizer=by_hand)[0])
    assert job.progress.lr == {"default": [0.01, 0.1, 0.01]}


def test_frozen_batchnorm_stays_frozen(build):
    job = build({"model.norm": True, "batchnorm.freeze": "norm", "ema": {}})
    run(job)
    assert not job.task.model.train().norm.training
    assert_same_weights(job.task.model.norm.state_dict(), torch.nn.BatchNorm1d(16).state_dict())


@pytest.mark.parametrize(
    ("momentum", "expected"),
    [
        ({"initial": 0.4, "milestones": [1, 2], "floor": 0.15}, [0.4, 0.2, 0.15]),
        ({"function": "extras.halving"}, [1, 0.5, 0.25]),
    ],
)
def test_batchnorm_momentum_by_epoch(build, momentum, expected):
    changes = {"model.norm": True, "batchnorm.momentum": momentum}
    history = run(build(changes | {"hooks": [{"_target_": "extras.Watcher"}]}))
    assert history["momentum"] == [expected[step // 4] for step in range(10)]


@pytest.mark.parametrize(
    "changes",
    [
        {"model._target_": "extras.Keywords", "data.collate": "extras.as_keywords"},
        {"model._target_": "extras.OwnSteps"},
        {"criterion": {"_target_": "torch.nn.CrossEntropyLoss"}},
    ],
    ids=["keywords", "own steps", "criterion"],
)
def test_every_step_convention_trains_alike(build, changes):
    job = build(changes | {"step": None})
    history = run(job)
    assert_same_weights(job.task.model.state_dict(), train_by_hand(10)[0])
    if "train/twice" in history or hasattr(job.task.model, "val_step"):
        assert history["train/twice"] == [2 * loss for loss in history["train/loss"]]
        assert history["val/samples"][0] == (6 * 6 + 4 * 4) / 10


@pytest.mark.parametrize(
    ("precision", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16)]
)
def test_mixed_precision_equals_a_plain_loop_and_covers_evaluation(build, precision, dtype):
    job = build(
        {"train.precision": precision, "step": "extras.autocast_step", "train.max_steps": 4}
    )
    history = run(job)
    assert history["val/bits"] == [torch.finfo(dtype).eps]
    torch.manual_seed(0)
    net, points = toy.Net(), toy.Points()
    optimizer = torch.optim.Adam(net.parameters(), 0.01)
    scaler = torch.amp.GradScaler("cpu", enabled=precision == "fp16")
    for x, y in zip(points.x.split(6), points.y.split(6), strict=True):
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype):
            loss = net.loss(x, y)["loss"]
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    assert_same_weights(job.task.model.state_dict(), net.state_dict())


def test_best_scores_may_be_negative_and_ties_do_not_count(build):
    job, progress = build({"checkpoint.best": [{"metric": "val/score", "mode": "max"}]}), Progress()
    scores = [-3, -5, -3, math.nan, -1]
    improved = [note_records(job.config, progress, {"val/score": score}) for score in scores]
    assert improved == [True, False, False, False, True]
    with pytest.raises(UsageError, match="did you mean 'val/scores'"):
        note_records(job.config, Progress(metrics={"val/scores": 1}), {"val/scores": 1})


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"param_groups": [{"match": "backbone"}]},
            "param_groups.0.match: 'backbone' matches nothing",
        ),
        ({"batchnorm.freeze": True}, "batchnorm.freeze: '.*' matches nothing"),
        ({"hooks": [{"_target_": "extras.Misspelt"}]}, "did you mean 'after_step'?"),
        ({"hooks": [{"_target_": "extras.Swapping"}]}, "hooks: a hook swapped the weights"),
        ({"model._target_": "extras.in_bfloat16", "ema": {}}, "ema: an average of 16-bit weights"),
        ({"optimizer": None}, "optimizer: this key is required"),
        ({"step": None}, "set `step`, or `criterion`"),
        ({"metrics": {"m": {"ratio": ["los", "b"]}}}, "metrics.m: the step gave no 'los'; did you"),
        ({"train.compile": {"backend": "none such"}}, "train.compile: InvalidBackend"),
        ({"model._target_": "torchvision.models.resnet18"}, "pip install torchvision"),
        (
            {
                "data.train": {"_target_": "extras.Stream", "sizes": [9]},
                "model.width": "${steps_per_epoch}",
            },
            "model.width: ${steps_per_epoch} is not known",
        ),
    ],
    ids=lambda value: str(value)[:30],
)
def test_mistakes(build, changes, message, monkeypatch):
    monkeypatch.setitem(sys.modules, "torchvision", None)
    with pytest.raises(UsageError, match=re.escape(message)):
        run(build(changes))


def test_sync_batchnorm_is_refused_on_the_cpu(build):
    job = build({"batchnorm.sync": True})
    with pytest.raises(UsageError, match="SyncBatchNorm only for GPUs"):
        prepare_batchnorm(job.task.model, job.config, torch.device("cpu"), 2, False)
    with pytest.raises(UsageError, match="with an iterable dataset"):
        prepare_batchnorm(job.task.model, job.config, torch.device("cuda"), 2, True)


def test_the_template_is_a_config_and_the_schema_accepts_real_ones(tmp_path):
    (tmp_path / "run.yaml").write_text(describe.template())
    assert load_config(tmp_path / "run.yaml").settings.train.epochs == 10
    assert "None" not in re.findall(r"## (.*)", describe.template())
    schema = json.loads(json.dumps(describe.json_schema()))
    for file in [
        tmp_path / "run.yaml",
        *ROOT.glob("examples/*/run.yaml"),
        ROOT / "cli/starter/run.yaml",
    ]:
        jsonschema.validate(read_file(file).value, schema)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(
            yaml.safe_load(describe.template()) | {"ema": {"decay": "high"}}, schema
        )


def test_the_manual_names_every_key():
    manual = "".join(page.read_text() for page in (ROOT / "docs").glob("*.md"))
    words = set(re.findall(r"\w+", manual))
    assert [dotted(path) for path, _ in describe.all_keys() if path[-1] not in words] == []


def test_a_chain_of_streams_without_a_length(build):
    streams = [{"_target_": "extras.Stream", "sizes": [6]} for _ in range(2)]
    chain = {"_target_": "torch.utils.data.ChainDataset", "datasets": streams}
    job = build({"data.train": chain, "train.max_steps": None, "train.epochs": 2})
    assert len(run(job)["train/loss"]) == 4


def lightning_module():
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = toy.Net(dropout=0.5)
            self.net.dropout.eval()

        def training_step(self, batch):
            return self.net.loss(*batch)

        @torch.no_grad()
        def validation_step(self, batch, batch_idx):
            self.log("epoch", self.current_epoch + self.trainer.sanity_checking)

        def on_validation_epoch_end(self):
            self.log("end", self.global_step, sync_dist=True)

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 0.01)

    return Module()


def test_a_lightning_module_with_its_own_modes_decorators_and_an_average(build):
    changes = {"step": None, "optimizer": None, "ema": {}}
    job = build(changes | {"model._target_": f"{__name__}.lightning_module"})
    history = run(job)
    assert history["val_ema/epoch"] == history["val/epoch"] == [0, 1, 2]
    assert history["val/end"] == [4, 8, 10]
    assert_same_weights(job.task.model.net.state_dict(), train_by_hand(10)[0])


def test_a_metric_object_that_lightning_logs_at_a_training_epochs_end(build):
    changes = {"step": None, "optimizer": None, "data.val": None}
    job = build(changes | {"model._target_": "idioms.counting_module"})
    module = job.task.model
    module.on_train_epoch_start = lambda: module.seen.update(3)
    module.on_train_epoch_end = lambda: module.log("seen", module.seen)
    assert run(job)["epoch/seen"] == [3, 3]


def test_an_average_that_keeps_nothing_equals_a_model_that_folds_its_adapter_in(build):
    history = run(build({"model._target_": "idioms.Adapted", "ema": {"decay": 1e-9}}))
    assert history["val_ema/loss"] == pytest.approx(history["val/loss"], rel=1e-5)


def test_more_shapes_than_torch_would_compile_are_all_compiled(build):
    job = build({"train.compile": {"backend": "eager"}})
    stats = torch._dynamo.utils.counters["stats"]
    before = stats["unique_graphs"]
    for size in range(2, 12):
        job.task.model(torch.zeros(size, 4))
    assert stats["unique_graphs"] - before == 10
