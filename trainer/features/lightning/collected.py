"""Saves what a module collects outside its `state_dict`: plain attributes and metric objects."""

import contextlib
import functools
import math
import types
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeGuard

import numpy as np
import torch
from torch import nn
from torch.distributed.tensor import DTensor
from torch.utils.data import Dataset

from traind.state import codec
from traind.trainer.features.lightning.support import lightning_base
from traind.trainer.features.metric_objects import is_metric

_TORCHS_OWN = {*vars(nn.Module()), "_compiled_call_impl"}
_CONTAINERS = (dict, list, tuple, set, frozenset, deque)
_PLAIN = (bool, int, float, complex, str, bytes, types.NoneType)
_SMALL_DICT, _SMALL_TENSOR = 256, 1 << 20
_MOST_ITEMS, _MOST_BYTES = 10_000, 1 << 26
"""A module may hold a dataset, which would take too long to look through at each snapshot."""


class Collected:
    """The attributes of the `LightningModule`s and metric objects under some roots.

    Only what differs from the start of training is saved, so a new config still applies.
    An object's attributes may depend on each other, as a cache and its flag do. So if one of the
    changed ones cannot be saved, none of that object's are, and a warning names it.
    """

    def __init__(self, roots: Mapping[str, nn.Module]) -> None:
        self._roots = roots
        self._warned: set[str] = set()
        self._alive: list[object] = []  # marks hold ids, which must not pass to new objects
        self._helpers = {path for path, helper in _helpers(roots) if _is_savable(vars(helper))}
        self._start = {path: _marks(owner, self._alive) for path, owner in self._owners().items()}
        self._first_owners = list(self._owners().values())

    def state_dict(self) -> dict[str, Any]:
        state = {}
        for path, owner in self._owners().items():
            start, marks = self._start.get(path, {}), _marks(owner, [])
            values = _attributes(owner) | _caches(owner)
            changed = {name: values[name] for name in marks if marks[name] != start.get(name)}
            deleted = sorted(start.keys() - marks.keys())
            try:
                packed = {name: _pack(value, (path, name)) for name, value in changed.items()}
            except _Unsavable as error:
                self._warn(path, str(error))
                continue
            if packed or deleted:
                caches = sorted(changed.keys() & _caches(owner).keys())
                state[path] = {"changed": packed, "caches": caches, "deleted": deleted}
        return state

    def load_state_dict(self, state: dict[str, Any], device: torch.device | None) -> None:
        """With a `device`, all tensors go there."""
        for path, owner in self._owners().items():
            if path not in state:
                continue
            for name in state[path]["deleted"]:
                with contextlib.suppress(AttributeError):
                    delattr(owner, name)
            for name, packed in state[path]["changed"].items():
                if name in state[path]["caches"]:
                    owner.register_buffer(name, _unpack(packed, device), persistent=False)
                else:
                    vars(owner)[name] = _unpack(packed, device)

    def remember(self) -> Callable[[], None]:
        """Return a function that takes back what the modules collect from now on."""
        undos: list[Callable[[], object]] = []
        for owner in self._first_owners:
            undos += _undos(vars(owner), depth=0)
            for value in _attributes(owner).values():
                undos += _undos(value, depth=2)

        def undo() -> None:
            for each in undos:
                each()

        return undo

    def _owners(self) -> dict[str, Any]:
        helpers = {path: each for path, each in _helpers(self._roots) if path in self._helpers}
        return dict(_modules(self._roots)) | helpers

    def _warn(self, path: str, cause: str) -> None:
        if path not in self._warned:
            self._warned.add(path)
            print(
                f"warning: {cause}, so a resumed run has the plain attributes of {path} as they "
                "were at the start. Keep tensors, numbers, text and built-in containers there"
            )


class _Unsavable(Exception):
    pass


def _modules(roots: Mapping[str, nn.Module]) -> Iterator[tuple[str, Any]]:
    """Yield the Lightning modules and metric objects. Other layers' attributes are only caches."""
    for prefix, root in roots.items():
        for path, module in root.named_modules(prefix=prefix):
            is_collection = hasattr(module, "compute_groups")
            if lightning_base(module) or is_metric(module) or is_collection:
                yield path, module


def _helpers(roots: Mapping[str, nn.Module]) -> Iterator[tuple[str, Any]]:
    """Small objects in attributes, such as a running average of the user's own."""
    for path, module in _modules(roots):
        for name, value in _attributes(module).items() if lightning_base(module) else ():
            is_other = isinstance(value, (*_CONTAINERS, *_PLAIN, torch.Tensor, type, Dataset))
            if not is_other and type(getattr(value, "__dict__", None)) is dict:
                yield f"{path}.{name}", value


def _attributes(owner: object) -> dict[str, Any]:
    ignored = _TORCHS_OWN if isinstance(owner, nn.Module) else ()
    return {name: value for name, value in vars(owner).items() if name not in ignored}


def _caches(owner: Any) -> dict[str, Any]:
    """The buffers that `state_dict` leaves out. An attribute may say what one of them holds."""
    names = owner._non_persistent_buffers_set if isinstance(owner, nn.Module) else ()
    return {name: owner._buffers[name] for name in sorted(names) if name in owner._buffers}


def _marks(owner: object, found: list[object]) -> dict[str, object]:
    """A cache counts as changed only when it is replaced, since DDP writes to every buffer."""
    found += _caches(owner).values()
    marks = {name: _mark(value, found, set()) for name, value in _attributes(owner).items()}
    return marks | {name: id(buffer) for name, buffer in _caches(owner).items()}


def _mark(value: object, found: list[object], above: set[int]) -> object:
    """A value that compares equal for as long as `value` is unchanged.

    The objects inside `value` are added to `found`, which keeps their ids from being reused.
    """
    if isinstance(value, _PLAIN):
        return type(value), value
    found.append(value)
    if isinstance(value, _CONTAINERS) and id(value) not in above:
        items, above = _items(value), above | {id(value)}
        if len(items) > _MOST_ITEMS:
            found.append(items)
            return type(value), list(map(id, items))
        return type(value), [_mark(item, found, above) for item in items]
    if _is_plain_tensor(value):
        return id(value), value._version
    if type(value) is np.ndarray and value.nbytes <= _MOST_BYTES:
        return id(value), zlib.crc32(value.tobytes())
    return id(value)


def _is_plain_tensor(value: object) -> TypeGuard[torch.Tensor]:
    is_weight = isinstance(value, nn.Parameter | DTensor)
    return isinstance(value, torch.Tensor) and not is_weight and not value.is_inference()


def _undos(value: object, depth: int) -> Iterator[Callable[[], object]]:
    """This runs at every step, so it looks into small dicts only, and copies no large tensor."""
    if isinstance(value, dict | list | set | deque):
        yield functools.partial(_refill, value, _items(value))
        if isinstance(value, dict) and depth and len(value) <= _SMALL_DICT:
            for item in value.values():
                yield from _undos(item, depth - 1)
    elif _is_plain_tensor(value) and value.numel() <= _SMALL_TENSOR:
        yield functools.partial(_rewrite, value, value._version, value.detach().clone())
    elif type(value) is np.ndarray and value.flags.writeable and value.size <= _SMALL_TENSOR:
        yield functools.partial(np.copyto, value, value.copy())


def _items(container: Iterable[object]) -> list[object]:
    return [*container, *container.values()] if isinstance(container, dict) else list(container)


def _refill(container: Any, items: list[object]) -> None:
    if list(map(id, _items(container))) == list(map(id, items)):
        return
    container.clear()
    if isinstance(container, dict):
        half = len(items) // 2
        container.update(dict(zip(items[:half], items[half:], strict=True)))
    elif isinstance(container, set):
        container.update(items)
    else:
        container.extend(items)


def _rewrite(tensor: torch.Tensor, version: int, values: torch.Tensor) -> None:
    if tensor._version != version:
        tensor.data = values  # autograd would object to a change in place before its pass


def _is_savable(value: object) -> bool:
    with contextlib.suppress(_Unsavable):
        _copy(value, (), None)
        return True
    return False


def _copy(value: object, path: codec.TreePath, device: torch.device | None) -> Any:
    """Copy a value through the snapshot's own encoding, which leaves autograd's graphs behind."""
    tensors: dict[str, torch.Tensor] = {}

    def store(place: codec.TreePath, tensor: torch.Tensor) -> str:
        if isinstance(tensor, nn.Parameter | DTensor):
            raise codec.UnsavableError(place, "a weight")
        tensors[name := str(len(tensors))] = tensor.detach().to(device or tensor.device)
        return name

    try:
        return codec.decode(codec.encode(value, path, store), tensors.__getitem__)
    except codec.UnsavableError as error:
        raise _Unsavable(str(error).partition(". State may")[0]) from None
    except RecursionError:
        raise _Unsavable(f"cannot save {'.'.join(path)}: it contains itself") from None


def _pack(value: Any, path: codec.TreePath) -> dict[str, Any]:
    """A list of like tensors becomes one tensor, since a snapshot pays for each of them."""
    value = _copy(value, path, None)
    are_dense = type(value) is list and all(
        type(item) is torch.Tensor and not item.is_sparse for item in value
    )
    if are_dense and len({(tensor.dtype, tensor.device) for tensor in value}) == 1:
        joined = torch.cat([tensor.reshape(-1) for tensor in value])
        return {"joined": joined, "shapes": [list(tensor.shape) for tensor in value]}
    return {"value": value}


def _unpack(packed: dict[str, Any], device: torch.device | None) -> Any:
    packed = _copy(packed, (), device)
    if "value" in packed:
        return packed["value"]
    parts = packed["joined"].split([math.prod(shape) for shape in packed["shapes"]])
    shaped = zip(parts, packed["shapes"], strict=True)
    return [part.reshape(shape).clone() for part, shape in shaped]
