"""The states of random generators, as bytes that are quick to take and to compare."""

import contextlib
import json
import random
import struct
import types
from collections.abc import Iterator, Mapping
from typing import Any, TypeGuard

import numpy as np
import torch

Generator = torch.Generator | np.random.Generator | np.random.RandomState | random.Random
Generators = Mapping[str, Generator]
States = dict[str, bytes]

_PYTHON_VERSION, _PYTHON_WORDS = 3, struct.Struct("625I")
_DEEPEST, _WIDEST = 8, 64

script_generators: dict[str, Generator] = {}
"""Those in the script's variables. Any of its code may draw from them, in a forked worker too."""


def is_generator(thing: object) -> TypeGuard[Generator]:
    # By its type, since `isinstance` asks a lazy object for its class, and so sets it to work.
    return issubclass(type(thing), Generator) and not isinstance(thing, random.SystemRandom)


def global_generators() -> dict[str, Generator]:
    found: dict[str, Generator] = {
        "random": random._inst,
        "numpy": np.random.mtrand._rand,
        "torch": torch.default_generator,
        **script_generators,
    }
    if torch.cuda.is_initialized():
        found |= {f"cuda:{i}": each for i, each in enumerate(torch.cuda.default_generators)}
    return found


def get_state(generator: Generator) -> bytes:
    if isinstance(generator, random.Random):
        _, words, gaussian = generator.getstate()
        return _PYTHON_WORDS.pack(*words) + json.dumps(gaussian).encode()
    if isinstance(generator, np.random.RandomState):
        state: Any = generator.get_state(legacy=False)
    elif isinstance(generator, np.random.Generator):
        state = generator.bit_generator.state
    else:
        return generator.get_state().numpy().tobytes()
    return json.dumps(state, default=lambda a: {"$": a.dtype.str, "v": a.tobytes().hex()}).encode()


def set_state(generator: Generator, state: bytes) -> None:
    def with_arrays(members: dict[str, Any]) -> Any:
        is_array = "$" in members
        return np.frombuffer(bytes.fromhex(members["v"]), members["$"]) if is_array else members

    if isinstance(generator, random.Random):
        gaussian = json.loads(state[_PYTHON_WORDS.size :])
        generator.setstate((_PYTHON_VERSION, _PYTHON_WORDS.unpack_from(state), gaussian))
    elif isinstance(generator, np.random.RandomState):
        generator.set_state(json.loads(state, object_hook=with_arrays))
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = json.loads(state, object_hook=with_arrays)
    else:
        generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))


def get_states(generators: Generators) -> States:
    return {name: get_state(generator) for name, generator in generators.items()}


def set_states(generators: Generators, states: Mapping[str, bytes]) -> None:
    for name in generators.keys() & states.keys():
        set_state(generators[name], states[name])


@contextlib.contextmanager
def undrawn(generators: Generators) -> Iterator[None]:
    """Afterwards the generators are as they were before."""
    states = get_states(generators)
    yield
    set_states(generators, states)


def find_generators(roots: Mapping[str, object], deepest: int = _DEEPEST) -> dict[str, Generator]:
    """Those that these objects hold, by their paths, such as a transform's in a dataset.

    It looks into attributes and short containers only, so it does not walk through the samples.
    """
    found: dict[str, Generator] = {}
    seen = {id(each) for name, each in global_generators().items() if name not in script_generators}

    def search(path: str, thing: Any, depth: int) -> None:
        kind = type(thing)
        if id(thing) in seen or issubclass(kind, type | types.ModuleType | torch.Tensor):
            return
        seen.add(id(thing))
        if is_generator(thing):
            found[path] = thing
            return
        if kind is types.MethodType:
            parts: Any = {"self": thing.__self__}
        elif kind in (list, tuple, dict):
            parts = (
                {} if len(thing) > _WIDEST else thing if kind is dict else dict(enumerate(thing))
            )
        else:
            parts = vars(thing) if kind.__dictoffset__ else {}
        for name, part in list(parts.items()) if depth < deepest else ():
            search(f"{path}.{name}", part, depth + 1)

    for name, root in roots.items():
        search(name, root, 0)
    return found
