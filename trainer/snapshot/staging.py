"""Copies a rank's share of the state into a buffer. This is all that training waits for."""

from collections.abc import Sequence

from traind.trainer.fsdp.tensors import identity, local
from traind.trainer.job import Job
from traind.trainer.snapshot.buffer import Buffer, Index, lay_out
from traind.trainer.snapshot.registry import Capture


class Stager:
    def __init__(self, job: Job, descriptors: Sequence[int]) -> None:
        self._job = job
        self._buffers = [Buffer(descriptor) for descriptor in descriptors]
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
        self._buffers[slot].fault_in(self._size)

    def stage(self, slot: int) -> int:
        """Returns the size in bytes."""
        capture, buffer = self._capture(), self._buffers[slot]
        placed, self._size = lay_out(capture.tensors)
        buffer.map(self._size)
        buffer.mark_incomplete()
        for name, tensor in capture.tensors.items():
            buffer.tensor(placed[name]).copy_(local(tensor))
        job = self._job
        weights = {
            identity(weight)
            for name, weight in job.task.named_parameters()
            if name not in job.progress.infinite_weights
        }
        finite = [name for name, tensor in capture.tensors.items() if identity(tensor) in weights]
        index = Index(
            job.group.rank, capture.state, placed, capture.shared, finite, vars(job.progress)
        )
        buffer.write_index(index, self._size)
        return self._size

    def _capture(self) -> Capture:
        return self._job.registry.capture(self._job.group.rank, self._job.group.size)
