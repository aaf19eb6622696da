"""What a GPU asks of traind. Each `gpu` test runs on `--device`, so also on the CPU."""

import pytest
import torch
import toy

from tests.harness import RANDOM, assert_same_run, assert_same_weights, needs_fsdp, slow
from tests.helpers.plain_loop import train_by_hand
from traind.core.journal import UsesDevice
from traind.daemon.records.opening import read_records, run_apart

gpu = pytest.mark.gpu
FUSED = {"optimizer": {"_target_": "torch.optim.AdamW", "lr": 0.01, "fused": True}}
RUNS_AHEAD = {"hooks": [{"_target_": "devices.RunsAhead"}]}


def on(device):
    return {"train.device": device, "train.deterministic": True}


def lines(project, name):
    return (project.folder / name).read_text().splitlines()


def resume_twice(project):
    """From memory after a crash in step 3, and from the store after a preemption at step 4."""
    project.plant("load-train-13", "SIGKILL")
    project.plant("load-val-0", "SIGTERM")
    assert "from memory" in project.run("checkpoint.every_steps=1", expect=75)
    assert "from checkpoint" in project.run()


@gpu(1)
@pytest.mark.slow
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_it_resumes_exactly(make_project, uninterrupted, device, precision):
    changes = RANDOM | on(device) | {"train.precision": precision, "data.num_workers": 1}
    project = make_project(changes | {"ema.decay": 0.9})
    project.plant("update-3", "SIGKILL")
    project.plant("update-5", "SIGTERM")
    assert "from memory" in project.run("checkpoint.every_steps=1", expect=75)
    assert "resumed at step 5 " in project.run()
    assert_same_run(project, uninterrupted(changes | {"ema.decay": 0.9}))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("strategy", ["ddp", pytest.param("fsdp", marks=needs_fsdp)])
def test_two_gpus_resume_exactly(make_project, uninterrupted, strategy):
    changes = RANDOM | on("cuda") | {"cluster": {"ranks_per_node": 2, "strategy": strategy}}
    project = make_project(changes)
    project.plant("update-5", "SIGTERM")
    project.run(expect=75)
    assert "resumed at step 5 " in project.run()
    assert_same_run(project, uninterrupted(changes))


@gpu(2)
@pytest.mark.parametrize("fused", [True, slow(False)])
def test_an_early_update_trains_and_skips_as_a_plain_loop_does(make_project, device, fused):
    """Sample 7 is in the second batch of each epoch of four."""
    changes = {"model.norm": True, "data.train.poisoned": [7], "train.clip_norm": 0.5}
    project = make_project(changes | on(device) | FUSED | RUNS_AHEAD | {"optimizer.fused": fused})
    project.run()
    weights, history = train_by_hand(
        10,
        model=lambda: toy.Net(norm=True),
        optimizer=lambda weights: torch.optim.AdamW(weights, 0.01, fused=fused),
        clip_norm=0.5,
        leave_out=[1, 5, 9],
        device=device,
    )
    assert_same_weights(project.weights(), weights)
    assert project.histories()["train/loss"]["values"] == history["train/loss"]
    assert (project.folder / "flagged").exists() == fused


@pytest.mark.parametrize("model", ["toy.Spiking", slow("devices.Masked")])
def test_an_alarm_on_one_rank_holds_back_the_update_on_all(make_project, model):
    """Only the second rank has the bad sample, and only its buffers show that."""
    built = {"_target_": model} | ({"harm": "statistics"} if model == "toy.Spiking" else {})
    changes = FUSED | {"model": built, "data.train.poisoned": [10], "cluster.ranks_per_node": 2}
    changes["data.drop_last"] = True
    waiting, early = make_project(changes), make_project(changes | RUNS_AHEAD)
    for project in (waiting, early):
        project.run()
    assert set(lines(early, "flagged")) == {"0", "1"}
    assert early.status()["skipped_batches"] == 5
    assert_same_run(early, waiting)


@gpu(3)
@pytest.mark.slow
@pytest.mark.parametrize("fused", [True, False])
def test_the_host_never_drains_the_gpu_in_a_step(make_project, device, fused):
    """It only waits for the event that says that the step's numbers have arrived."""
    changes = {"model._target_": "toy.Ballasted", "model.norm": True, "ema.decay": 0.9}
    changes |= {"train": {"device": device, "clip_norm": 1, "max_steps": 6}, "data.val": None}
    changes |= {"data.micro_batch_size": 2, "hooks": [{"_target_": "devices.Syncs"}]}
    project = make_project(changes | FUSED | {"optimizer.fused": fused})
    project.run("checkpoint.every_steps=1")
    assert project.histories()["syncs"]["values"][2:] == [0, device == "cuda", 0, 0]


@gpu(3)
@pytest.mark.slow
def test_state_comes_back_on_the_device_where_it_was(make_project, uninterrupted, device):
    """NAdam keeps two numbers a weight on the host, and the model a tensor on the device."""
    changes = {"model._target_": "idioms.Queue", "optimizer._target_": "torch.optim.NAdam"}
    changes |= on(device) | {"hooks": [{"_target_": "devices.Placement"}]}
    project = make_project(changes)
    resume_twice(project)
    assert_same_run(project, uninterrupted(changes))
    assert set(project.histories()["on_host"]["values"]) == {12 if device == "cuda" else 24}


@gpu(4)
def test_new_ranks_start_only_when_the_old_ones_have_let_go_of_the_device(make_project, device):
    project = make_project(on(device) | {"model": {"_target_": "devices.Greedy", "device": device}})
    project.plant("update-2", "SIGKILL")
    project.run()
    assert lines(project, "earlier") == ["dead", "dead"]
    assert project.status()["restarts"] == 1


@gpu(4)
def test_auto_never_leaves_the_gpu_unless_told_to(make_project, device):
    project = make_project({"train.device": "auto" if device == "cuda" else "cpu"})
    project.plant("update-3", "SIGTERM")
    project.run(expect=75)
    if device == "cpu":
        records = read_records(project.run_dir)
        records.record(UsesDevice(device="cuda"))
        run_apart(records.flush())
    before = project.checkpoints()

    project.environment["CUDA_VISIBLE_DEVICES"] = ""
    for chosen in ("auto", "cuda"):
        assert "set train.device=cpu" in project.run(f"train.device={chosen}", expect=75)
    assert project.checkpoints() == before
    assert "resumed at step 3" in project.run("train.device=cpu")
    torch.testing.assert_close(dict(project.weights()), train_by_hand(10)[0], rtol=1e-3, atol=1e-4)


@gpu(5)
@pytest.mark.slow
def test_auto_stays_on_the_cpu_and_the_run_can_be_moved(make_project, device):
    changes = {"optimizer._target_": "torch.optim.NAdam", "train.max_steps": 2}
    project = make_project(changes | {"hooks": [{"_target_": "devices.Placement"}]})
    project.run()
    output = project.run("train.device=auto", "train.max_steps=4")
    assert ("set train.device=cuda" in output) == torch.cuda.is_available()
    project.run(f"train.device={device}", "train.max_steps=6")
    moved = 12 if device == "cuda" else 24
    assert project.histories()["on_host"]["values"] == [24] * 4 + [moved] * 2


@gpu(5)
def test_an_operation_with_no_deterministic_kernel_is_named_at_once(make_project, device):
    project = make_project(on(device) | {"model._target_": "devices.Careless"})
    output = project.run("checkpoint.every_steps=1", expect=2)
    assert "no deterministic kernel for put_" in output
    assert "train.deterministic=warn" in output
    assert "restarting" not in output
    assert "resumed at step 2" in project.run("train.deterministic=warn")
    assert set(lines(project, "settings")) == {"benchmark=False,fills=False"}


@gpu(5)
@pytest.mark.slow
def test_a_dataset_may_live_on_the_device(make_project, uninterrupted, device):
    resident = {"_target_": "devices.ResidentPoints", "device": device}
    project = make_project(on(device) | {"data.train": resident})
    if device == "cuda":
        assert "workers cannot use the GPU" in project.run("data.num_workers=1", expect=2)
    project.run()
    assert_same_run(project, uninterrupted(on(device)))


@gpu(6)
@pytest.mark.slow
def test_cuda_graphs_accumulate_as_an_eager_loop_does(make_project, device):
    """torch records a graph in the second pass, and replays it from the third."""
    changes = {"train.compile": {"mode": "reduce-overhead"}, "train.device": device}
    changes |= {"data.micro_batch_size": 2, "data.val": None}
    project = make_project(changes | {"optimizer": {"_target_": "torch.optim.SGD", "lr": 0.1}})
    project.run()
    expected, _ = train_by_hand(10, optimizer=lambda w: torch.optim.SGD(w, 0.1), micro_batch_size=2)
    torch.testing.assert_close(dict(project.weights()), dict(expected), rtol=1e-3, atol=1e-4)


def test_a_fault_of_the_device_in_a_restore_is_a_crash_and_no_misfit(make_project):
    project = make_project({"model._target_": "devices.FailsToLoad"})
    project.run("train.max_steps=2")
    (project.folder / "fault").touch()
    output = project.run()
    assert "CUDA error" in output
    assert "does not fit" not in output
    assert project.status()["restarts"] == 1


def test_compiling_has_the_deadline_of_a_start(make_project):
    changes = {"model": {"_target_": "devices.compiles_slowly", "seconds": 3}, "data.val": None}
    project = make_project(changes | {"train.max_steps": 2, "recovery.hang_seconds": 2})
    assert "hang" not in project.run()


@needs_fsdp
def test_fsdp_moves_a_model_through_its_own_methods(make_project):
    cluster = {"ranks_per_node": 2, "strategy": "fsdp", "wrap": ".*Block"}
    project = make_project({"model._target_": "devices.Moved", "cluster": cluster})
    project.run("train.max_steps=1")
    assert {"model", "block"} <= set(lines(project, "moved"))


@needs_fsdp
def test_fsdp_in_bf16_holds_no_copy_of_a_weight_and_computes_what_ddp_does(make_project):
    changes = {"model._target_": "devices.Stacked", "step": "devices.step_that_counts_copies"}
    changes |= {"train.precision": "bf16", "cluster": {"ranks_per_node": 2, "wrap": "Normed"}}
    ddp, fsdp = (make_project(changes | {"cluster.strategy": each}) for each in ("ddp", "fsdp"))
    for project, held in ((ddp, 3), (fsdp, 0)):
        project.run()
        metrics = project.status()["metrics"]
        assert (metrics["epoch/made"], metrics["epoch/held"]) == (3, held)
    assert_same_weights(fsdp.weights(), ddp.weights())
