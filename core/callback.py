"""Lets a lower layer report to a higher one without importing it."""

from collections.abc import Callable
from typing import Generic, ParamSpec

P = ParamSpec("P")


class Callback(Generic[P]):
    """Its owner calls it like a function. It calls whoever connected last, if anyone has."""

    _listener: Callable[P, None] | None = None

    def connect(self, listener: Callable[P, None] | None) -> None:
        self._listener = listener

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> None:
        if self._listener:
            self._listener(*args, **kwargs)
