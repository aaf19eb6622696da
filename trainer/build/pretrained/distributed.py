"""Reads a folder of `torch.distributed.checkpoint` whole, in one process and with no collective."""

import io
import pickle
from pathlib import Path, PurePosixPath

import torch
from torch.distributed.checkpoint import DefaultLoadPlanner, FileSystemReader, filesystem, metadata
from torch.distributed.checkpoint.planner import ReadItem

from traind.trainer.build.pretrained.unpickling import explaining, read_pickle, read_stream

_RECORDS = (
    metadata.Metadata,
    metadata.MetadataIndex,
    metadata.StorageMeta,
    metadata.BytesStorageMetadata,
    metadata.ChunkStorageMetadata,
    metadata.TensorStorageMetadata,
    metadata.TensorProperties,
    metadata._MEM_FORMAT_ENCODING,
    filesystem._StorageInfo,
    torch.serialization._get_layout,
)


def _memory_format(owner: object, name: str) -> object:
    """Early releases of Python 3.11 pickle the member of an enum as a call of `getattr`."""
    if owner is not metadata._MEM_FORMAT_ENCODING:
        raise pickle.UnpicklingError(f"it looks up {name!r}, which is no memory format")
    return metadata._MEM_FORMAT_ENCODING[name]


_IN_METADATA: dict[tuple[str, str], object] = {
    **{(record.__module__, record.__name__): record for record in _RECORDS},
    ("builtins", "getattr"): _memory_format,
    ("pathlib", "PosixPath"): PurePosixPath,
    ("pathlib._local", "PosixPath"): PurePosixPath,
}


class _Planner(DefaultLoadPlanner):
    """Limits what may be unpickled. torch's own planner would load any object."""

    def __init__(self, trust: bool) -> None:
        super().__init__(flatten_state_dict=False, flatten_sharded_tensors=False)
        self._trust = trust

    def load_bytes(self, read_item: ReadItem, value: io.BytesIO) -> None:
        self.state_dict[read_item.dest_index.fqn] = read_stream(value, self._trust)


def read_distributed(folder: Path, trust: bool, with_optimizers: bool) -> object:
    with explaining("torch.distributed.checkpoint cannot read it"):
        stored = read_pickle(folder / ".metadata", trust, _IN_METADATA)
        items = stored.state_dict_metadata
        paths = {name: tuple((stored.planner_data or {}).get(name, [name])) for name in items}
        optimizers = {p[: p.index("param_groups")] for p in paths.values() if "param_groups" in p}
        unwanted = [] if with_optimizers else [(*path, "state") for path in optimizers]
        flat = {
            name: torch.empty(item.size, dtype=item.properties.dtype)
            if isinstance(item, metadata.TensorStorageMetadata)
            else None
            for name, item in items.items()
            if not any(paths[name][: len(path)] == path for path in unwanted)
        }
        planner, reader = _Planner(trust), FileSystemReader(folder)
        planner.set_up_planner(flat, stored)
        reader.set_up_storage_reader(stored, True)
        reader.read_data(planner.create_local_plan(), planner).wait()
        return _nested({paths[name]: value for name, value in planner.state_dict.items()})


def _nested(flat: dict[tuple[str | int, ...], object]) -> object:
    """A number in a path is an index into a list: the keys of dicts were all turned into text."""
    if () in flat:
        return flat[()]
    children: dict[str | int, dict[tuple[str | int, ...], object]] = {}
    for path, value in flat.items():
        children.setdefault(path[0], {})[path[1:]] = value
    if children and all(isinstance(key, int) for key in children):
        return [_nested(children[key]) for key in sorted(children)]
    return {key: _nested(child) for key, child in children.items()}
