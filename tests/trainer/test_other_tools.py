"""`init_from` on checkpoints that other tools have written themselves."""

import pickle
import re
import shutil

import pytest
import torch
import torch.distributed.checkpoint as distributed
import toy
from torch.distributed.checkpoint.state_dict import get_state_dict

from tests.harness import assert_same_weights
from tests.helpers.in_process import run
from tests.helpers.plain_loop import train_by_hand
from tests.trainer.test_pretrained import Trap, server  # noqa: F401
from traind.core.errors import UsageError

pytestmark = pytest.mark.filterwarnings("ignore")

LIKE_LIGHTNING = {
    "data.train.size": 36,
    "train": {"epochs": 4, "device": "cpu", "threads": 1},
    "scheduler": {"_target_": "torch.optim.lr_scheduler.ExponentialLR", "gamma": 0.5},
    "train.scheduler_interval": "epoch",
}
LANGUAGE = {
    "model": {"_target_": "language.model"},
    "step": None,
    "data": {
        "train": {"_target_": "language.Texts", "labelled": [8] * 8},
        "batch_size": 2,
        "shuffle": False,
    },
    "optimizer": {"_target_": "torch.optim.AdamW", "lr": 0.01, "weight_decay": 0},
    "train": {"epochs": 2, "device": "cpu", "threads": 1},
}


def start(path, **options):
    return {"init_from": {"path": str(path), **options}, "seed": 5}


def weights(job):
    return job.task.model.state_dict()


@pytest.fixture(scope="module", params=[{}, {"validates": True}, {"accumulate": 2}], ids=str)
def lightning(request, tmp_path_factory):
    from tests.helpers.writers import fit_lightning

    folder = tmp_path_factory.mktemp("lightning")
    return folder, fit_lightning(folder, **request.param), "accumulate" in request.param


@pytest.mark.parametrize(
    ("file", "step"),
    [
        *(("epoch=1", 12), ("step=3", 3), ("step=12", 12), ("step=15", 15)),
        *(("last", 24), ("after-fit", 24)),
    ],
)
def test_a_lightning_fit_goes_on_to_where_it_would_have_ended(build, lightning, file, step):
    folder, expected, accumulates = lightning
    changes = LIKE_LIGHTNING | start(folder / f"{file}.ckpt", resume=True)
    job = build(changes | {"data.micro_batch_size": 3 if accumulates else 6})
    assert (job.progress.step, job.progress.total_steps) == (step, 24)
    assert ("mid-epoch" in job.notes) if step % 6 else not job.notes
    run(job)
    assert job.progress.step == 24
    torch.testing.assert_close(weights(job), expected)


def test_the_lightning_module_itself_goes_on(build, lightning):
    folder, expected, _ = lightning
    module = {
        "model": {"_target_": "tests.helpers.writers.ValidatingLit"},
        "step": None,
        "optimizer": None,
    }
    changes = LIKE_LIGHTNING | module | {"scheduler": None, "train.scheduler_interval": None}
    run(job := build(changes | start(folder / "epoch=1.ckpt", resume=True)))
    assert job.progress.step == 24
    torch.testing.assert_close(weights(job), expected)


def test_a_folder_of_several_checkpoints_lists_them(build, lightning):
    with pytest.raises(UsageError, match=r"after-fit.ckpt, epoch=0.ckpt.*Name one in init_from"):
        build(start(lightning[0]))


def test_lightnings_weights_alone_say_that_the_optimizer_starts_empty(build, lightning):
    job = build(LIKE_LIGHTNING | start(lightning[0] / "weights-only.ckpt", resume=True))
    assert (job.progress.step, job.progress.total_steps) == (24, 24)
    assert "has no optimizer state" in job.notes


@pytest.fixture
def shards(tmp_path):
    import language

    model, folder = language.model(), tmp_path / "served" / "model"
    model.save_pretrained(folder, max_shard_size="1KB")
    assert len(list(folder.glob("model-*.safetensors"))) > 2
    return folder, model.state_dict()


def test_shards_load_by_their_folder_their_index_or_its_url(build, shards, server):  # noqa: F811
    folder, expected = shards
    index = "model.safetensors.index.json"
    for path in (folder, folder / index, f"{server[0]}/model/{index}"):
        assert_same_weights(weights(build(LANGUAGE | start(path))), expected)


def test_a_shard_that_is_missing_or_elsewhere_is_named(build, shards):
    folder, _ = shards
    (shard := min(folder.glob("model-*"))).rename(folder.parent / shard.name)
    with pytest.raises(UsageError, match=f"the shard {shard.name}: No such file"):
        build(LANGUAGE | start(folder))
    index = folder / "model.safetensors.index.json"
    index.write_text(index.read_text().replace(shard.name, f"../{shard.name}"))
    with pytest.raises(UsageError, match="not the name of a file beside the index"):
        build(LANGUAGE | start(folder))


def test_a_run_of_transformers_trainer_goes_on(build, tmp_path):
    from tests.helpers.writers import fit_transformers

    expected = fit_transformers(tmp_path)
    for step in (3, 4, 6):
        job = build(LANGUAGE | start(tmp_path / f"checkpoint-{step}", resume=True))
        assert (job.progress.step, job.progress.epoch) == (step, step // 4)
        run(job)
        assert job.progress.step == 8
        torch.testing.assert_close(weights(job), expected, rtol=1e-4, atol=1e-4)


@pytest.fixture
def trained():
    """A model and its optimizer after 6 steps, which is in the middle of the second epoch."""
    found = []
    train_by_hand(
        6,
        model=lambda: found.append(toy.Net()) or found[0],
        before_step=lambda _, optimizer: found.append(optimizer),
    )
    return found[:2]


def by_distributed_checkpoint(folder, model, optimizer, **more):
    state = dict(zip(("model", "optim"), get_state_dict(model, optimizer), strict=True))
    distributed.save({"app": state, **more}, checkpoint_id=folder, no_dist=True)


def by_torchsnapshot(folder, model, optimizer, **more):
    import traind.state.shards  # noqa: F401

    # isort: split
    from torchsnapshot import Snapshot, StateDict

    progress = StateDict(step=6, **more)
    Snapshot.take(str(folder), {"net": model, "adam": optimizer, "progress": progress})


def by_accelerate(folder, model, optimizer):
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True)
    accelerator.prepare(model, optimizer)
    accelerator.save_state(folder)


@pytest.mark.parametrize("write", [by_distributed_checkpoint, by_torchsnapshot, by_accelerate])
def test_another_librarys_folder_loads_and_goes_on(build, tmp_path, trained, write):
    write(folder := tmp_path / "saved" / "6", *trained)
    for path in (folder, folder.parent):
        job = build(start(path))
        assert_same_weights(weights(job), trained[0].state_dict())
        assert (job.progress.step, job.notes) == (0, "")
    job = build(start(folder, resume=True))
    assert (job.progress.step, job.progress.epoch, job.progress.position) == (6, 1, 12)
    run(job)
    assert_same_weights(weights(job), train_by_hand(10)[0])

    shutil.copytree(folder, folder.with_name("7"))
    with pytest.raises(UsageError, match="it holds 2 checkpoints: 6, 7"):
        build(start(folder.parent))
    for file in folder.rglob("*"):
        if file.is_file() and not file.name.startswith("."):
            file.write_bytes(file.read_bytes()[:40])
    with pytest.raises(UsageError, match=r"cannot read it|cut short"):
        build(start(folder))


@pytest.mark.parametrize("write", [by_distributed_checkpoint, by_torchsnapshot])
def test_a_folder_that_would_run_code_needs_trust(build, tmp_path, trained, write):
    trap = Trap()
    trap.path = str(tmp_path / "sprung")
    write(tmp_path / "saved", *trained, trap=trap)
    with pytest.raises(UsageError, match=r"needs posix\.mkdir.*init_from\.trust"):
        build(start(tmp_path / "saved"))
    assert not (tmp_path / "sprung").exists()
    build(start(tmp_path / "saved", trust=True))


def test_metadata_may_look_up_a_memory_format_and_nothing_else(build, tmp_path, trained):
    class LookUp:
        def __reduce__(self):
            return getattr, (distributed.Metadata, "__init__")

    by_distributed_checkpoint(tmp_path / "saved", *trained)
    (tmp_path / "saved" / ".metadata").write_bytes(pickle.dumps(LookUp()))
    with pytest.raises(UsageError, match="looks up '__init__', which is no memory format"):
        build(start(tmp_path / "saved"))


@pytest.mark.parametrize(
    "layout",
    [
        lambda w: {"net": w, "epoch": 3},
        lambda w: {"nets": [{"generator": w}], "critic": {"w": torch.ones(1)}},
        lambda w: {"model_state_dict": w, "loss": torch.tensor(0.5)},
        lambda w: {"state_dict": {f"net.{name}": value for name, value in w.items()}},
    ],
)
def test_weights_under_any_key_load_if_there_is_one_reading(build, tmp_path, layout):
    torch.save(layout(expected := toy.Net().state_dict()), tmp_path / "f")
    assert_same_weights(weights(build(start(tmp_path / "f"))), expected)


@pytest.mark.parametrize("is_flat", [False, True])
def test_several_readings_are_listed_and_a_key_chooses(build, tmp_path, is_flat):
    pair = torch.nn.ModuleDict({"student": toy.Net(), "teacher": toy.Net()})
    nested = {name: model.state_dict() for name, model in pair.items()}
    torch.save({"app": pair.state_dict() if is_flat else nested}, file := tmp_path / "f")
    with pytest.raises(
        UsageError, match=r"app.student, app.teacher. Choose one with init_from.key"
    ):
        build(start(file))
    assert_same_weights(weights(build(start(file, key="app.teacher"))), nested["teacher"])
    with pytest.raises(UsageError, match=re.escape("no weights under init_from.key, 'tutor'")):
        build(start(file, key="tutor"))


def test_the_usual_key_wins_and_the_others_are_mentioned(build, tmp_path):
    content = {"model": toy.Net().state_dict(), "model_ema": toy.Net().state_dict()}
    torch.save(content, tmp_path / "f")
    job = build(start(tmp_path / "f"))
    assert_same_weights(weights(job), content["model"])
    assert "under model_ema fit too" in job.notes


@pytest.mark.parametrize(
    ("counters", "place"),
    [
        ({"epoch": 1, "global_step": 6}, (6, 1, 12, 16)),
        ({"epoch": 1, "global_step": 8}, (8, 2, 0, 16)),  # the index of the epoch that has ended
        ({"global_step": 6}, (6, 1, 12, 16)),
        ({"epoch": 2}, (8, 2, 0, 16)),
        ({"epoch": 2, "global_step": 100}, (100, 2, 0, 108)),  # another batch size
    ],
)
def test_plain_counters_give_a_place_and_a_length(build, tmp_path, counters, place):
    torch.save({"model": toy.Net().state_dict(), **counters}, tmp_path / "f")
    changes = {"train.max_steps": None, "train.epochs": 4}
    found = build(start(tmp_path / "f", resume=True) | changes).progress
    assert (found.step, found.epoch, found.position, found.total_steps) == place


def test_a_schedule_free_optimizer_keeps_the_state_in_its_groups(build, tmp_path):
    import schedulefree

    model = toy.Net()
    (optimizer := schedulefree.AdamWScheduleFree(model.parameters())).train()
    for _ in range(4):
        model.loss(*toy.Points()[:6])["loss"].backward()
        optimizer.step()
    expected = {name: value.clone() for name, value in model.state_dict().items()}
    optimizer.eval()
    content = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "epoch": 1}
    torch.save(content, tmp_path / "f")
    resume = start(tmp_path / "f", resume=True)
    job = build(resume | {"optimizer._target_": "schedulefree.AdamWScheduleFree"})
    (ours,) = (each.optimizer for each in job.optimizations.values())
    ours.train()
    torch.testing.assert_close(dict(weights(job)), expected)
    assert (ours.param_groups[0]["k"], ours.param_groups[0]["lr"]) == (4, 0.01)
    with pytest.raises(UsageError, match="of another kind"):
        build(resume)
