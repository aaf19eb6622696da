"""Brings numbers from a GPU to the host, without making the host wait for its other work."""

from collections.abc import Sequence
from typing import TypeGuard

import torch

Number = float | torch.Tensor


class Fetch:
    """Numbers on their way to the host. All that are on a GPU come in one transfer."""

    def __init__(self, numbers: Sequence[Number]) -> None:
        self._numbers = numbers
        self._arrival: torch.cuda.Event | None = None
        far = [n.reshape(()).double() for n in numbers if _is_far(n)]
        self._fetched = torch.stack(far).to("cpu", non_blocking=True) if far else None
        if far:
            self._arrival = torch.cuda.Event()
            self._arrival.record()

    @property
    def has_arrived(self) -> bool:
        return self._arrival is None or self._arrival.query()

    def result(self) -> list[float]:
        """It waits for the transfer, and not for what the GPU has been given since."""
        if self._arrival is not None:
            self._arrival.synchronize()
        fetched = iter([] if self._fetched is None else self._fetched.tolist())
        return [next(fetched) if _is_far(n) else float(n) for n in self._numbers]


def _is_far(number: Number) -> TypeGuard[torch.Tensor]:
    return isinstance(number, torch.Tensor) and not number.is_cpu
