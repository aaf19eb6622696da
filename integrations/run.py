"""What a script sees of traind: `attach`, and the `Run` that it returns."""

import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Generic, TypeVar

from traind.core.errors import UsageError
from traind.integrations.engine import Engine
from traind.integrations.loops import Kind

T = TypeVar("T")

RANK_PID = "TRAIND_RANK_PID"
"""The variable that tells a rank's own process from those that it starts."""


class _Loop(Generic[T]):
    """Stands for what it wraps, with its length and its attributes. It can be used again."""

    def __init__(self, engine: Engine, kind: Kind, wrapped: Any, first: int | None = None) -> None:
        self._engine, self._kind, self._first = engine, kind, first
        self.__wrapped__: Any = wrapped.__wrapped__ if isinstance(wrapped, _Loop) else wrapped

    def __iter__(self) -> Iterator[T]:
        return self._engine.iterate(self._kind, self.__wrapped__, self._first)

    def __len__(self) -> int:
        return len(self.__wrapped__)

    def __bool__(self) -> bool:
        return True

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)


class Run:
    """A script's link to traind. `traind.attach` returns it, and always the same one.

    Under `traind run`, its loops go on where they were after any interruption. Under plain `python`
    they are the loops that they stand for.
    """

    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def epochs(self, *bounds: int) -> _Loop[int]:
        """In place of `range`, for a loop that has another inside."""
        return _Loop(self._engine, "epochs", range(*bounds))

    def steps(self, *bounds: int) -> _Loop[int]:
        """In place of `range`, for a loop that trains and fetches its own batches."""
        return _Loop(self._engine, "steps", range(*bounds))

    def batches(self, loader: Iterable[T]) -> _Loop[T]:
        """In place of the loader, or any other iterable, that the loop trains on."""
        return _Loop(self._engine, "batches", loader)

    def enumerate(self, loader: Iterable[T], start: int = 0) -> _Loop[tuple[int, T]]:
        """In place of `enumerate(loader)`. After a resume it counts on from where it was."""
        return _Loop(self._engine, "batches", loader, start)

    def log(self, metrics: Mapping[str, Any] | None = None, /, **more: Any) -> None:
        """Record numbers or one-element tensors. A name with no `/` gets `train/` in front.

        Values that are logged several times in one step are averaged. Those of rank 0 count.
        """
        self._engine.log({**(metrics or {}), **more})

    @property
    def state(self) -> dict[str, Any]:
        """Saved with the run: keep counters, sums and best scores in it."""
        return self._engine.state

    @property
    def step(self) -> int:
        """The iterations so far in which an attached optimizer has stepped."""
        return self._engine.progress.step

    @property
    def catching_up(self) -> bool:
        """Whether a resume is redoing lines before the saved place. No weight is loaded yet."""
        return self._engine.is_catching_up


_run: Run | None = None


def use_engine(engine: Engine) -> None:
    """A rank calls this before the script's first line."""
    global _run
    _run, os.environ[RANK_PID] = Run(engine), str(os.getpid())


def attach(framework: object = None, /, **objects: Any) -> Run:
    """Have these objects saved under these names, and return the run.

    They may be modules, optimizers, tensors, random generators, anything else with `state_dict` and
    `load_state_dict`, or lists and dicts of those. Call it again for objects that are made later.

    `framework` is a `Trainer` of transformers or Lightning, before it trains, or an `Accelerator`.
    """
    global _run
    if os.environ.get(RANK_PID, str(os.getpid())) != str(os.getpid()):
        raise UsageError(
            "traind.attach was called in a process that the script has started. Under traind the "
            "script is one rank, as under torchrun: set cluster.ranks_per_node in place of "
            "spawning ranks, and keep the training under `if __name__ == '__main__':`"
        )
    if _run is None:
        _run = Run(Engine())
        if os.environ.get("RANK", "0") == "0":
            print(
                f"traind: nothing is saved. For that, use `traind run {sys.argv[0]}`",
                file=sys.stderr,
            )
    _run._engine.attach(objects)
    if framework is not None:
        from traind.integrations.frameworks import attach_framework

        attach_framework(_run._engine, framework)
    return _run
