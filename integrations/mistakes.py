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
import torch._dynamo.pgo
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.hooks import RemovableHandle

from traind.core.errors import UsageError
from traind.integrations.callers import user_frame, variables
from traind.integrations.objects import Objects

_RUN_LOOPS = ("batches", "steps", "epochs")
_ENUMERATE = "would count from 0 again after a resume. Use run.enumerate(loader) in its place"
_MOVE_INSIDE = "would start anew after a resume. Put it inside, as in run.batches(zip(a, b))"
_PLAIN_ITERATORS = (type(iter(range(0))), type(iter([0])), type(iter((0,))), itertools.count)
_NOT_ATTACHED = "is not attached, so a resume starts it anew. Add it to traind.attach"
_MOST_WRAPPERS, _GLIMPSE = 3, 256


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


class Wrappers:
    """Checks what holds the iterator of a loop that trains, once for each line with a loop."""

    def __init__(self) -> None:
        self._unchecked = weakref.WeakKeyDictionary[Any, str]()
        self._checked: set[str] = set()

    def note(self, iterator: Iterator[Any]) -> None:
        frame = user_frame()
        if (line := f"{frame.f_code.co_filename}:{frame.f_lineno}") not in self._checked:
            self._unchecked[iterator] = line

    def check(self) -> None:
        """At a boundary, where only that loop's iterator is running."""
        for iterator, line in list(self._unchecked.items()) if self._unchecked else ():
            if iterator.gi_running:
                del self._unchecked[iterator]
                self._checked.add(line)
                _refuse_counting(iterator, line)


def _refuse_counting(loop: object, where: str, depth: int = _MOST_WRAPPERS) -> None:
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
            _refuse_counting(holder, where, depth - 1)


class Bystanders:
    """Warns of the script's schedulers, scalers and models that change and are not attached."""

    def __init__(self, objects: Objects, warn: Callable[[str], None]) -> None:
        self._objects, self._warn = objects, warn
        self._watched: list[tuple[str, weakref.ref[torch.Tensor], bytes]] = []

    def look_at(self, named: Iterable[tuple[str, Any]]) -> None:
        saved, weights = list(self._objects.things.values()), self._objects.weights()
        for each in saved:  # it grows by the schedulers that these are made of
            saved += getattr(each, "_schedulers", ()) if isinstance(each, LRScheduler) else ()
        self._watched = []
        for name, value in named:
            kind = type(value)
            what = f"`{name.rpartition('.')[2]}`, a {kind.__name__},"
            is_scaler = issubclass(kind, torch.amp.GradScaler) and value.is_enabled()
            if (is_scaler or issubclass(kind, LRScheduler)) and not any(value is e for e in saved):
                self._warn(f"{what} {_NOT_ATTACHED}")
            elif issubclass(kind, nn.Module):
                own = [
                    w for w in value.parameters() if w not in weights and type(w) is nn.Parameter
                ]
                self._watched += [
                    (what, weakref.ref(w), _glimpse(w)) for w in own[-1:] if not w.is_meta
                ]

    def check(self) -> None:
        # torch notes there which sizes it has seen change. A new process starts with none.
        if "AutoDynamic" in repr(getattr(torch._dynamo.pgo, "_CODE_STATE", None)):
            self._warn(
                "torch.compile has met a second shape and now uses kernels for any size, which a "
                "resume may round differently from. Pass dynamic=False, or keep the shapes fixed"
            )
        attached = self._objects.weights() if self._watched else {}
        for what, reference, glimpse in self._watched:
            if (w := reference()) is not None and w not in attached and _glimpse(w) != glimpse:
                self._warn(f"{what} changes in training and {_NOT_ATTACHED}")


def _glimpse(weight: torch.Tensor) -> bytes:
    return weight.detach().flatten()[:_GLIMPSE].cpu().clone().view(torch.uint8).numpy().tobytes()


def warn_of_early_use(
    name: str, module: nn.Module, is_early: Callable[[], bool], warn: Callable[[str], None]
) -> RemovableHandle:
    """For a resume: the lines that it redoes may compute something from untrained weights."""

    def notice(*_: object) -> None:
        if is_early():
            warn(
                f"the script runs `{name}` above its inner loop or between two loops, where a "
                "resume has not yet loaded the weights. If training depends on the result, this "
                "resume is not exact. Do that work below the inner loop, and keep it in run.state"
            )

    return module.register_forward_pre_hook(torch.compiler.disable(notice))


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
            names = [f" `{n.rpartition('.')[2]}`" for n, value in variables() if value is optimizer]
            raise UsageError(
                f"the optimizer{''.join(names[-1:])} ({type(optimizer).__name__}) steps and is not "
                "attached, so a resume would lose its state. Give it to traind.attach"
            )
        self._ticks[optimizer] = tick
