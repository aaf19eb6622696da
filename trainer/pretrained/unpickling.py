"""Reads a file of weights without letting it run code."""

import collections
import pickle
import re
import types
import warnings
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from traind.core.errors import UsageError

_PLAIN = ("int", "long", "float", "bool", "str", "list", "dict", "set", "tuple", "frozenset")
_HARMLESS = {
    *(("builtins", name) for name in _PLAIN),
    *(("__builtin__", name) for name in _PLAIN),
    *(
        ("collections", kind.__name__)
        for kind in (collections.OrderedDict, collections.defaultdict)
    ),
    ("collections", "Counter"),
    ("torch", "Size"),
    ("torch", "device"),
    ("torch._utils", "_rebuild_tensor_v2"),
    ("torch._utils", "_rebuild_parameter"),
}


class _Limited(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        is_dtype = module == "torch" and isinstance(vars(torch).get(name), torch.dtype)
        if (module, name) not in _HARMLESS and not is_dtype:
            raise UsageError(
                f"it needs {module}.{name}, and loading such things can run any code. If you trust "
                "the file, set init_from.trust to true"
            )
        return super().find_class(module, name)


_LIMITED_PICKLE = types.ModuleType("limited_pickle")
vars(_LIMITED_PICKLE).update(
    Unpickler=_Limited, load=lambda file, **how: _Limited(file, **how).load()
)


def read_file(file: Path, trust: bool) -> Any:
    try:
        with file.open("rb") as stream:
            start = stream.read(16)
    except OSError as error:
        raise UsageError(str(error.strerror)) from None
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return _load(file, start, trust)
    except UsageError:
        raise
    except Exception as error:  # a damaged pickle can raise anything
        is_known = start.startswith((b"PK", b"\x80")) or start[8:9] == b"{"
        found = (
            "it is cut short or damaged"
            if is_known
            else f"it is no checkpoint: it starts with {start!r}"
        )
        cause = re.split(r"\.\s|\n", str(error))[0]
        raise UsageError(
            f"{found} ({file.stat().st_size} bytes; {type(error).__name__}: {cause})"
        ) from None


def _load(file: Path, start: bytes, trust: bool) -> Any:
    if start[8:9] == b"{":
        return safetensors.torch.load_file(file)
    with file.open("rb") as stream:
        if not start.startswith((b"PK", b"\x80")):
            raise ValueError("neither torch.save nor safetensors wrote it")
        try:
            return torch.load(stream, map_location="cpu", weights_only=not trust)
        except pickle.UnpicklingError:
            # torch's own limits refuse even a defaultdict.
            stream.seek(0)
            return torch.load(stream, "cpu", pickle_module=_LIMITED_PICKLE, weights_only=False)
