"""User code that meets a GPU's ways. All of it also runs on the CPU."""

import os
import time
import warnings

import faults
import psutil
import torch
import toy
from torch import nn


def hold_back_side_streams(patch=setattr):
    """What a side stream is given now starts about half a second late."""
    wait_stream = torch.cuda.Stream.wait_stream

    def wait_and_sleep(stream, other):
        wait_stream(stream, other)
        with torch.cuda.stream(stream):
            torch.cuda._sleep(10**9)

    patch(torch.cuda.Stream, "wait_stream", wait_and_sleep)


class LateCopies:
    def before_run(self, context):
        hold_back_side_streams()


class Syncs:
    """A hook that counts how often the host has drained the GPU. In step 4 it does so itself."""

    def before_run(self, context):
        self.count = 0
        warnings.simplefilter("always")
        warnings.showwarning = self.note
        if context.model.last.bias.is_cuda:
            torch.cuda.set_sync_debug_mode("warn")

    def note(self, message, *_):
        self.count += "synchronizing" in str(message)

    def after_step(self, context):
        if context.step == 4:
            context.model.last.bias[0].item()
        context.log("syncs", self.count)
        self.count = 0


class RunsAhead:
    """A hook that has traind treat the CPU as a GPU, and logs if the update got a flag."""

    def before_run(self, context):
        from traind.trainer import optimization, step

        step._RUN_AHEAD_OF_THE_HOST += ("cpu",)
        skipping_if = optimization.Optimization.skipping_if

        def noted(own, flag):
            faults.append("flagged", context.rank)
            return skipping_if(own, flag)

        optimization.Optimization.skipping_if = noted


class Masked(toy.Net):
    """Has a buffer that was never finite, which raises the alarm at every step."""

    def __init__(self):
        super().__init__(norm=True)
        self.register_buffer("mask", torch.tensor(-torch.inf))


class Placement:
    """A hook that logs how many tensors of the optimizer's state are on the host."""

    def after_step(self, context):
        states = context.optimizers["default"].state.values()
        context.log("on_host", sum(value.is_cpu for state in states for value in state.values()))


class ResidentPoints(toy.Points):
    def __init__(self, device):
        super().__init__()
        self.x, self.y = self.x.to(device), self.y.to(device)


class Careless(toy.Net):
    """Asks for cuDNN's benchmarks, and from its third pass on uses an operation that races."""

    def __init__(self):
        super().__init__()
        torch.backends.cudnn.benchmark = True
        self.register_buffer("passes", torch.zeros(1))

    def forward(self, x):
        fills = torch.utils.deterministic.fill_uninitialized_memory
        faults.append("settings", f"benchmark={torch.backends.cudnn.benchmark},fills={fills}")
        self.passes += self.training
        if self.passes > 2:
            self.passes.clone().put_(torch.zeros_like(self.passes).long(), self.passes)
        return super().forward(x)


class Greedy(toy.Net):
    """Takes over half of a GPU, and notes whether earlier ranks or their children still live."""

    def __init__(self, device):
        super().__init__()
        earlier = faults.folder() / "pids"
        for pid in earlier.read_text().split() if earlier.exists() else []:
            faults.append("earlier", "alive" if is_alive(int(pid)) else "dead")
        faults.append("pids", os.getpid())
        if device == "cuda":
            size = int(0.55 * torch.cuda.mem_get_info()[1])
            self.hoard = torch.empty(size, dtype=torch.uint8, device=device)
        if os.fork() == 0:
            die_slowly()
        while len(earlier.read_text().split()) % 2:
            time.sleep(0.01)


def die_slowly():
    """It keeps the rank's descriptors as a loader worker does, and has many pages to give back."""
    pages = b"x" * (1 << 30)
    faults.append("pids", os.getpid())
    time.sleep(len(pages))


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


class FailsToLoad(toy.Net):
    """Meets a fault of the device while its state is loaded, if the file `fault` is there."""

    def _load_from_state_dict(self, state, prefix, metadata, strict, missing, unexpected, errors):
        if (faults.folder() / "fault").exists():
            (faults.folder() / "fault").unlink()
            errors.append("an exception occurred : ('CUDA error: unspecified launch failure',)")


def compiles_slowly(seconds):
    def backend(graph, _inputs):
        time.sleep(seconds)
        return graph

    net = toy.Net()
    net.compile(backend=backend)
    return net


class Replayed(toy.Net):
    """Like a CUDA graph, it hands autograd a gradient in memory that the next pass overwrites."""

    def __init__(self):
        super().__init__()
        self.static = torch.zeros(2)

    def forward(self, x):
        bias = self.last.bias.clone()
        bias.register_hook(lambda gradient: self.static.copy_(gradient).detach())
        return nn.functional.linear(self.first(x), self.last.weight, bias)


class Moved(toy.Deep):
    """Keeps a table that only its own `_apply` moves, in itself and in a block."""

    def __init__(self):
        super().__init__()
        self.blocks[0] = MovedBlock()

    def to(self, *arguments):
        faults.append("moved", "model")
        return super().to(*arguments)


class MovedBlock(toy.Block):
    def _apply(self, function, recurse=True):
        is_sharded = type(self.layer.weight) is not nn.Parameter
        faults.append("moved", "sharded block" if is_sharded else "block")
        return super()._apply(function, recurse)


class Stacked(toy.Net):
    """Normalised blocks, of which one is frozen, and one turns autocast off."""

    def __init__(self):
        super().__init__(width=64)
        self.blocks = nn.Sequential(*(Normed(exact=index == 3) for index in range(4)))
        self.blocks[1].requires_grad_(False)

    def forward(self, x):
        return self.last(self.blocks(self.first(x).float()))


class Normed(nn.Module):
    def __init__(self, exact):
        super().__init__()
        self.norm, self.layer, self.exact = nn.LayerNorm(64), nn.Linear(64, 64), exact

    def forward(self, x):
        with torch.autocast(x.device.type, enabled=not self.exact):
            return x + self.layer(self.norm(x)).tanh()


class _Casts(torch.utils._python_dispatch.TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.storages = []

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        result = function(*arguments, **keywords or {})
        if function is torch.ops.aten._to_copy.default and result.shape == (64, 64):
            reference = torch.multiprocessing.reductions.StorageWeakRef(result.untyped_storage())
            self.storages.append(reference)
        return result


def step_that_counts_copies(model, batch):
    """Of the blocks' weights: how many autocast made, and how many outlive the forward pass."""
    with _Casts() as casts:
        values = toy.step(model, batch)
    held = sum(not storage.expired() for storage in casts.storages)
    return values | {"made": len(casts.storages), "held": held}
