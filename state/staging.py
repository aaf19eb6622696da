"""Puts a rank's share of the state into a buffer. This is all that training waits for."""

import copy
from collections.abc import Callable, Iterable, Sequence

import torch

from traind.core.manifest import LARGE_BYTES
from traind.state.tensors import local
from traind.trainer.job import Job
from traind.state.buffer import Buffer, Index, lay_out
from traind.state.copier import Copy
from traind.state.registry import Capture


class Stager:
    def __init__(self, job: Job, descriptors: Sequence[int]) -> None:
        self._job = job
        gpu = job.device if job.device.type == "cuda" else None
        self._buffers = [Buffer(each, gpu) for each in descriptors]
        self._size = 0
        self._rehearsed = False

    def rehearse_once(self, slot: int | None) -> None:
        """Encode the state after the first step, so that what cannot be saved fails now."""
        if not self._rehearsed:
            self._rehearsed = True
            self._size = lay_out(self._capture().tensors)[1]
            if slot is not None:
                self.prepare(slot)

    def prepare(self, slot: int) -> None:
        self._buffers[slot].map(self._size)

    def stage(self, slot: int, then: Callable[[int], None]) -> None:
        """`then` gets the size in bytes once the buffer is whole. See `Copier` for when that is."""
        job, capture, buffer = self._job, self._capture(), self._buffers[slot]
        placed, size = lay_out(capture.tensors)
        self._size = size
        buffer.map(size)
        buffer.mark_incomplete()
        resting = self._resting_storages()
        now: list[Copy] = []
        later: list[Copy] = []
        for name, tensor in capture.tensors.items():
            own = local(tensor)
            can_wait = own.nbytes >= LARGE_BYTES and own.untyped_storage().data_ptr() in resting
            (later if can_wait else now).extend(buffer.copies(placed[name], own))
        infinite = set(job.progress.infinite_weights)
        finite = [name for name, weight in capture.weights.items() if weight not in infinite]
        progress = copy.deepcopy(vars(job.progress))
        index = Index(job.group.rank, capture.state, placed, capture.shared, finite, progress)

        def complete() -> None:
            buffer.write_index(index, size)
            then(size)

        job.copier.copy(now, later, complete)

    def _resting_storages(self) -> set[int]:
        """Those that nothing changes before the next update."""
        job, overlap = self._job, self._job.settings.checkpoint.overlap
        if overlap == "none":
            return set()
        resting = _storages(job.ema.module.parameters()) if job.ema else set()
        for optimization in job.optimizations.values():
            resting |= _storages(optimization.resting_state())
        weights = _storages(job.task.parameters())
        resting = resting | weights if overlap == "weights" else resting - weights
        return resting - _storages(job.task.buffers())

    def _capture(self) -> Capture:
        return self._job.registry.capture(self._job.group.rank, self._job.group.size)


def _storages(tensors: Iterable[torch.Tensor]) -> set[int]:
    dense = (tensor for tensor in tensors if tensor.layout == torch.strided)
    return {local(tensor).untyped_storage().data_ptr() for tensor in dense}
