"""The ranks of a run, and how they tell each other small things."""

import os
import pickle
from datetime import timedelta
from typing import TypeVar

import numpy as np
import torch
import torch.distributed as dist
import xxhash

from traind.core.errors import DeviceError
from traind.core.messages import Launch
from traind.worker.platform import INSIST_ON_THE_CPU

T = TypeVar("T")

_FIRST_CAPACITY = 512
_SIZE_BYTES = 8


class Group:
    def __init__(self, control: dist.ProcessGroup | None = None) -> None:
        self._control = control
        self.rank = control.rank() if control else 0
        self.size = control.size() if control else 1
        self._capacity = _FIRST_CAPACITY

    def exchange(self, value: T) -> list[T]:
        """Every rank's value, in rank order. Every rank must call this.

        It is one collective on the CPU, unless a value is larger than any before it. Sums are made
        from the result, so that their order never depends on how a backend cuts up a buffer.
        """
        if self.size == 1:
            return [value]
        body = pickle.dumps(value)
        data = np.frombuffer(len(body).to_bytes(_SIZE_BYTES) + body, dtype=np.uint8)
        while True:
            own = np.zeros(self._capacity, dtype=np.uint8)
            own[: len(data)] = data[: self._capacity]
            gathered = torch.empty(self.size, self._capacity, dtype=torch.uint8, device="cpu")
            dist.all_gather(list(gathered), torch.from_numpy(own), group=self._control)
            rows = [row.tobytes() for row in gathered.numpy()]
            needed = _SIZE_BYTES + max(int.from_bytes(row[:_SIZE_BYTES]) for row in rows)
            if needed <= self._capacity:
                return [pickle.loads(row[_SIZE_BYTES:]) for row in rows]
            self._capacity = 2 * needed

    def gather(self, value: T) -> list[T]:
        """Like `exchange`, for values that are large and rare."""
        gathered = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(gathered, value, group=self._control)
        return gathered

    def broadcast(self, tensor: torch.Tensor, source: int) -> None:
        """For a tensor on the CPU."""
        dist.broadcast(tensor, src=source, group=self._control)

    def broadcast_buffers(self, module: torch.nn.Module) -> None:
        """Give every rank the buffers of rank 0, which are the live ones under DDP."""
        if self.size == 1:
            return
        own = {name: (buffer.shape, buffer.dtype) for name, buffer in module.named_buffers()}
        is_alike = len(set(self.exchange(xxhash.xxh3_64_digest(repr(own).encode())))) == 1
        for name, (shape, dtype) in (own if is_alike else self.gather(own)[0]).items():
            path, _, last = name.rpartition(".")
            buffers = module.get_submodule(path)._buffers
            if own.get(name) != (shape, dtype):  # it grows with the data that each rank sees
                device = next(module.parameters()).device
                buffers[last] = torch.empty(shape, dtype=dtype, device=device)
            buffer = buffers[last]
            assert buffer is not None
            packed = buffer.detach().contiguous()
            dist.broadcast(packed.reshape(-1).view(torch.uint8), src=0)
            if not buffer.is_contiguous():
                buffer.detach().copy_(packed)


def meet(launch: Launch, port: int, listener: int | None) -> dist.Store:
    """Connect to one of torch's stores on the first node. Whoever has the listener serves it."""
    return dist.TCPStore(
        launch.meeting.address,
        port,
        is_master=listener is not None,
        timeout=_timeout(launch),
        wait_for_workers=False,
        master_listen_fd=listener,
    )


def _timeout(launch: Launch) -> timedelta:
    """The daemon has to notice a hang first, since it can collect the stacks."""
    deadline = max(launch.config.settings.recovery.deadlines.values())
    return timedelta(seconds=deadline + min(30, 2 * deadline))


def join_group(launch: Launch, listener: int | None, device: torch.device) -> Group:
    """Set up torch's default group from the agent's variables, and a second one for control."""
    rank, size, timeout = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]), _timeout(launch)
    store = meet(launch, launch.meeting.ranks_port, listener if rank == 0 else None)
    if launch.meeting.nodes > 1:
        _refuse_mixed_devices(store, rank, size, device)
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout)
    if device.type == "cuda" and size > 1:
        # NCCL connects at its first collective, which can take longer than a step may.
        dist.all_reduce(torch.zeros(1, device=device))
        torch.cuda.synchronize(device)
    return Group(dist.new_group(backend="gloo", timeout=timeout) if size > 1 else None)


def _refuse_mixed_devices(store: dist.Store, rank: int, size: int, device: torch.device) -> None:
    """At a run's first start, `train.device: auto` lets each node choose for itself."""
    store.set(f"device/{rank}", device.type)
    if device.type == "cpu" and b"cuda" in store.multi_get([f"device/{r}" for r in range(size)]):
        raise DeviceError(f"other nodes train on GPUs, and this has none. {INSIST_ON_THE_CPU}")
