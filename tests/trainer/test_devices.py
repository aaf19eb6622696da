"""The parts of the GPU's path that can be tried in one process."""

import contextlib
import importlib
import itertools
import os
import sys
import types

import pytest
import torch
import toy

from tests.harness import PLAIN
from traind.core.errors import DeviceError
from traind.core.files import memory_file
from traind.daemon.lead.policies import Watchdog
from traind.state.pinning import PinnedBuffer
from traind.trainer.optimization import Optimization, Schedule
from traind.trainer.parallel import start_default_group
from traind.trainer.step import train_step
from traind.worker import platform


@pytest.fixture
def descriptor():
    with os.fdopen(memory_file("test")) as file:
        yield file.fileno()


@pytest.fixture
def runtime(monkeypatch):
    """Stands in for CUDA's, and notes the sizes that it is asked to pin."""
    fake = types.SimpleNamespace(sizes=[], result=0, cudaError=types.SimpleNamespace(success=0))
    fake.cudaHostRegister = lambda _at, size, _flags: fake.sizes.append(size) or fake.result
    fake.cudaHostUnregister = lambda _at: fake.sizes.pop()
    fake.cudaGetErrorString = {2: "out of memory"}.get
    monkeypatch.setattr(torch.cuda, "cudart", lambda: fake)
    monkeypatch.setattr(torch.cuda, "set_device", lambda _: None)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda _: None)
    return fake


@pytest.mark.gpu(2)
def test_a_tensor_may_lie_across_the_pinned_parts_of_a_buffer(request, descriptor, device):
    if device == "cpu":
        request.getfixturevalue("runtime")
    source = torch.randn(300, 100, device=device).T
    buffer = PinnedBuffer(descriptor, source.device)
    for size in (5000, 50_000, 64 + source.nbytes):
        buffer.grow(size)
    copies = buffer.copies(64, source)
    assert len(copies) == 3
    assert source.is_cpu or all(target.is_pinned() for target, _ in copies)
    for target, part in copies:
        target.copy_(part)
    assert os.pread(descriptor, source.nbytes, 64) == source.cpu().numpy().tobytes()


def test_a_buffer_that_grows_pins_each_byte_once_and_in_few_parts(descriptor, runtime):
    buffer = PinnedBuffer(descriptor, torch.device("cpu"))
    for size in range(1 << 20, 2 << 20, 1000):
        buffer.grow(size)
    buffer.copies(0, torch.zeros(1))
    assert sum(runtime.sizes) == os.fstat(descriptor).st_size < 2.3 * 2**20
    assert len(runtime.sizes) < 10
    del buffer
    assert runtime.sizes == []


def test_a_refusal_to_pin_is_told(descriptor, runtime, capsys):
    runtime.result = 2
    buffer = PinnedBuffer(descriptor, torch.device("cpu"))
    buffer.grow(1 << 20)
    assert len(buffer.copies(0, torch.zeros(1))) == 1
    assert "cannot pin 1 MiB of a snapshot buffer: out of memory" in capsys.readouterr().out


def test_gradients_that_a_graph_overwrites_are_accumulated_all_the_same(build, monkeypatch):
    changes = {"model._target_": "devices.Replayed", "data.micro_batch_size": 2}
    changes |= {"optimizer": {"_target_": "torch.optim.SGD", "lr": 1}}

    def first_update():
        job = build(changes)
        train_step(job, job.data.train.next_batch(job.progress), 1.0)
        return job.task.model.last.bias

    torch.manual_seed(0)
    net, points = toy.Net(), toy.Points()
    logits = net.last(net.first(points.x[: PLAIN["data"]["batch_size"]]))
    torch.nn.functional.cross_entropy(logits, points.y[: len(logits)]).backward()
    expected = net.last.bias - net.last.bias.grad
    monkeypatch.delitem(sys.modules, "torch._inductor.cudagraph_trees", raising=False)
    assert not torch.allclose(first_update(), expected), "the model no longer acts like a graph"
    importlib.import_module("torch._inductor.cudagraph_trees")
    torch.testing.assert_close(first_update(), expected)


def test_the_scalars_that_an_optimizer_keeps_on_the_host_stay_there():
    """The meta device stands in for the GPU."""
    weight = torch.nn.Parameter(torch.zeros(2, device="meta"))
    optimization = Optimization(torch.optim.NAdam([weight]), lambda: {weight: "w"}, Schedule())
    saved = {"step": torch.tensor(1.0), "mu_product": torch.tensor(0.5)}
    saved |= {"exp_avg": weight.detach(), "exp_avg_sq": weight.detach()}
    optimization.load_state_dict(optimization.state_dict() | {"state": {"w": saved}})
    on_host = [key for key, value in optimization.optimizer.state[weight].items() if value.is_cpu]
    assert on_host == ["step", "mu_product"]


def test_the_deadline_is_that_of_a_start_while_any_rank_compiles():
    watchdog = Watchdog({"start-up": 100, "step": 5}, longest_tick=1)

    def ticks_until_hung():
        return next(n for n in itertools.count(1) if watchdog.tick(1) or watchdog.is_hung(False))

    watchdog.heard("step")
    for rank, has_begun, ticks in [(0, True, 101), (1, True, 101), (0, False, 101), (1, False, 6)]:
        watchdog.compiles(rank, has_begun)
        assert ticks_until_hung() == ticks


def test_a_node_with_no_gpu_leaves_when_others_have_chosen_theirs(build):
    second = types.SimpleNamespace(rank=1, size=2, exchange=lambda own: ["cuda", own])
    with pytest.raises(DeviceError, match="other nodes train on GPUs"):
        start_default_group(None, second, torch.device("cpu"), build({}).config)


@pytest.mark.parametrize(
    ("cause", "raised"),
    [("CUDA error: unknown error", DeviceError), ("CUDA error: out of memory", RuntimeError)],
)
def test_a_gpu_that_is_counted_and_does_not_work(build, monkeypatch, cause, raised):
    def fail(_device):
        raise RuntimeError(cause)

    config = build({"train.device": "auto"}).config
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "set_device", fail)
    monkeypatch.setattr("sys.path", [])
    with contextlib.chdir("."), pytest.raises(raised, match=cause):
        platform.set_up_process(config, 0)
    with contextlib.chdir("."):
        assert platform.set_up_process(config, 0, used="cpu").type == "cpu"
