"""Reads a file of weights without letting it run code."""

import contextlib
import pickle
import re
import types
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import safetensors.torch
import torch

from traind.core.errors import UsageError

_PLAIN = ("int", "long", "float", "bool", "str", "list", "dict", "set", "tuple", "frozenset")
_HARMLESS = {
    *(("builtins", name) for name in _PLAIN),
    *(("__builtin__", name) for name in _PLAIN),
    *(("collections", name) for name in ("OrderedDict", "defaultdict", "Counter")),
    ("torch", "Size"),
    ("torch", "device"),
    ("torch._utils", "_rebuild_tensor_v2"),
    ("torch._utils", "_rebuild_parameter"),
}


class _Limited(pickle.Unpickler):
    also: Mapping[tuple[str, str], object] = types.MappingProxyType({})

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) in self.also:
            return self.also[module, name]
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
    """Read a file that `torch.save` or safetensors wrote."""
    try:
        with file.open("rb") as stream:
            start = stream.read(16)
    except OSError as error:
        raise UsageError(str(error.strerror)) from None
    is_known = start.startswith((b"PK", b"\x80")) or start[8:9] == b"{"
    found = f"it is no checkpoint: it starts with {start!r}"
    with explaining("it is cut short or damaged" if is_known else found, file):
        if not is_known:
            raise ValueError("neither torch.save nor safetensors wrote it")
        if start[8:9] == b"{":
            return safetensors.torch.load_file(file)
        with file.open("rb") as stream:
            return read_stream(stream, trust)


def read_stream(stream: IO[bytes], trust: bool) -> Any:
    """Read what `torch.save` wrote. Without `trust`, only harmless types are unpickled."""
    try:
        return torch.load(stream, map_location="cpu", weights_only=not trust)
    except pickle.UnpicklingError:
        # torch's own limits refuse even a defaultdict.
        stream.seek(0)
        return torch.load(stream, "cpu", pickle_module=_LIMITED_PICKLE, weights_only=False)


def read_pickle(file: Path, trust: bool, also: Mapping[tuple[str, str], object]) -> Any:
    """A plain pickle. `also` has what else it may use without trust, by module and name."""
    with file.open("rb") as stream:
        if trust:
            return pickle.load(stream)
        unpickler = _Limited(stream)
        unpickler.also = also
        return unpickler.load()


@contextlib.contextmanager
def explaining(found: str, file: Path | None = None) -> Iterator[None]:
    """Turns a reader's failure into a short error that begins with `found`."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    except UsageError:
        raise
    except Exception as error:  # a damaged pickle can raise anything
        size = f"{file.stat().st_size} bytes; " if file else ""
        cause = re.split(r"\.\s|\n", str(error))[0]
        raise UsageError(f"{found} ({size}{type(error).__name__}: {cause})") from None
