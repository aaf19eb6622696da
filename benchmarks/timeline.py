"""Notes when training reaches a point, without making the host wait for a GPU."""

import threading
import time

import torch


class Timeline:
    """On a GPU the host only queues work. A mark is then an event in that queue, and its time is
    when the GPU gets there, so the time between two marks includes any that the GPU stood idle."""

    def __init__(self, on_gpu: bool) -> None:
        self._on_gpu = on_gpu
        self._marks: list[tuple[str, float | torch.cuda.Event, float]] = []
        self._cpu_clocks: set[int] = set()

    def mark(self, name: str) -> None:
        # On a GPU, autograd runs the backward pass in a thread of its own. Both threads train.
        self._cpu_clocks.add(time.pthread_getcpuclockid(threading.get_ident()))
        cpu = sum(map(time.clock_gettime, self._cpu_clocks))
        self._marks.append((name, _queue_event() if self._on_gpu else time.time(), cpu))

    def take(self) -> list[tuple[str, float, float]]:
        """Each mark's name, time and CPU time since the last call. Only this waits for the GPU."""
        marks, self._marks = self._marks, []
        if self._on_gpu:
            last = _queue_event()
            last.synchronize()
        now = time.time()
        return [
            (name, at if isinstance(at, float) else now - at.elapsed_time(last) / 1000, cpu)
            for name, at, cpu in marks
        ]


def _queue_event() -> torch.cuda.Event:
    event = torch.cuda.Event(enable_timing=True)
    event.record()
    return event
