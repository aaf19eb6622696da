"""Finds what would make a resume differ in silence, before there is anything to lose."""

import ast
import gc
import itertools
import types
import weakref
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from traind.core.errors import UsageError

_RUN_LOOPS = ("batches", "steps", "epochs")
_ENUMERATE = "would count from 0 again after a resume. Use run.enumerate(loader) in its place"
_MOVE_INSIDE = "would start anew after a resume. Put it inside, as in run.batches(zip(a, b))"
_PLAIN_ITERATORS = (type(iter(range(0))), type(iter([0])), type(iter((0,))), itertools.count)
_MOST_WRAPPERS = 3


def refuse_builtin_enumerate(tree: ast.Module, file: Path) -> None:
    """Wherever the text shows it: around `run.batches`, a `tqdm` of it, or a name for it."""
    runs = {"run"} | {
        ast.unparse(target)
        for node in ast.walk(tree)
        if isinstance(node, ast.Assign) and _called(node.value) == "attach"
        for target in node.targets
    }

    def is_loop(node: ast.expr, names: set[str]) -> bool:
        if not isinstance(node, ast.Call):
            return isinstance(node, ast.Name) and node.id in names
        if isinstance(node.func, ast.Attribute) and ast.unparse(node.func.value) in runs:
            return node.func.attr in _RUN_LOOPS
        return _called(node) in ("tqdm", "zip", "iter") and any(
            is_loop(a, names) for a in node.args
        )

    def search(node: ast.AST, names: set[str]) -> None:
        match node:
            case ast.Call(ast.Name("enumerate"), [first, *_]) if is_loop(first, names):
                raise UsageError(f"{file}:{node.lineno}: the builtin enumerate {_ENUMERATE}")
        for child in ast.iter_child_nodes(node):
            search(child, set() if isinstance(child, ast.FunctionDef) else names)
        match node:
            case ast.Assign([ast.Name(name)], value):
                names.add(name) if is_loop(value, names) else names.discard(name)

    search(tree, set())


def _called(node: ast.expr) -> str:
    return ast.unparse(node.func).rpartition(".")[2] if isinstance(node, ast.Call) else ""


def refuse_counting_wrappers(loop: object, where: str, depth: int = _MOST_WRAPPERS) -> None:
    """Look at what holds a loop's iterator: anything that counts its items is not restored."""
    for holder in gc.get_referrers(loop) if depth else ():
        if type(holder) is enumerate:
            raise UsageError(f"{where}: the builtin enumerate {_ENUMERATE}")
        if type(holder) is itertools.islice:
            raise UsageError(f"{where}: islice around the loop {_MOVE_INSIDE}")
        if type(holder) is tuple and any(type(z) is zip for z in gc.get_referrers(holder)):
            if holder[0] is not loop:
                raise UsageError(
                    f"{where}: zip takes an item before traind's loop does, and a resume would "
                    "lose it. Put run.steps or run.batches first"
                )
            if any(type(member) in _PLAIN_ITERATORS for member in holder):
                raise UsageError(
                    f"{where}: a range or a list in a zip with the loop {_MOVE_INSIDE}"
                )
        elif type(holder) is types.GeneratorType and holder is not loop:
            refuse_counting_wrappers(holder, where, depth - 1)


def loose_state(variables: Iterable[tuple[str, Any]], attached: Iterable[Any]) -> Iterator[str]:
    """Warnings of schedulers and scalers that the script has, and has not attached."""
    saved = list(attached)
    for each in saved:  # it grows by the schedulers that these are made of
        saved += getattr(each, "_schedulers", ()) if isinstance(each, LRScheduler) else ()
    for name, value in variables:
        kind = type(value)
        is_scaler = issubclass(kind, torch.amp.GradScaler) and value.is_enabled()
        if (is_scaler or issubclass(kind, LRScheduler)) and not any(value is e for e in saved):
            yield (
                f"`{name.rpartition('.')[2]}`, a {kind.__name__}, is not attached, so a resume "
                "starts it anew. Add it to traind.attach"
            )


class Strangers:
    """Optimizers that step and are not attached. One that lives for one iteration does no harm."""

    def __init__(self, attached_weights: Callable[[], Iterable[torch.Tensor]]) -> None:
        self._attached_weights = attached_weights
        self._ticks = weakref.WeakKeyDictionary[Optimizer, int]()

    def check(self, optimizer: Optimizer, tick: int, has_attached_any: bool) -> None:
        if self._ticks.get(optimizer) == tick:
            return
        own = {weight for group in optimizer.param_groups for weight in group["params"]}
        is_harmless = has_attached_any and own.isdisjoint(self._attached_weights())
        if optimizer in self._ticks or not is_harmless:
            raise UsageError(
                f"an optimizer ({type(optimizer).__name__}) steps and is not attached, so a resume "
                "would lose its state. Before the loop, call "
                "run = traind.attach(model=model, optimizer=optimizer)"
            )
        self._ticks[optimizer] = tick
