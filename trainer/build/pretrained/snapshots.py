"""Reads a folder of torchsnapshot whole, as its rank 0 saw it.

`Snapshot.restore` needs the objects that were saved and runs collectives, and `read_object` is
quadratic over a whole model. So this module calls the parts that both are made of.
"""

import asyncio
import contextlib
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import torch

import traind.state.shards  # noqa: F401
from traind.trainer.build.pretrained.unpickling import explaining, read_stream

# isort: split
from torchsnapshot import manifest
from torchsnapshot.flatten import inflate
from torchsnapshot.io_preparer import prepare_read
from torchsnapshot.manifest_ops import get_manifest_for_rank
from torchsnapshot.scheduler import sync_execute_read_reqs
from torchsnapshot.serialization import string_to_dtype
from torchsnapshot.storage_plugins.fs import FSStoragePlugin

_MEMORY_BUDGET_BYTES = 1 << 30


def read_snapshot(folder: Path, trust: bool) -> dict[str, Any]:
    with explaining("torchsnapshot cannot read it"):
        stored = manifest.SnapshotMetadata.from_yaml((folder / ".snapshot_metadata").read_text())
        entries, sharded = get_manifest_for_rank(stored, 0)
        containers, values, futures, requests = {}, {}, {}, []
        for path, entry in (entries | sharded).items():
            if manifest.is_container_entry(entry):
                containers[path] = entry
            elif getattr(entry, "serializer", None) == "torch_save":
                with (folder / vars(entry)["location"]).open("rb") as stream:
                    values[path] = read_stream(stream, trust)
            else:
                reads, future = prepare_read(entry, _room_for(entry))
                futures[path] = future
                requests += reads
        with contextlib.closing(asyncio.new_event_loop()) as loop:
            storage = FSStoragePlugin(str(folder))
            sync_execute_read_reqs(requests, storage, _MEMORY_BUDGET_BYTES, 0, loop)
        values |= {path: future.obj for path, future in futures.items()}
        names = dict.fromkeys(unquote(path.partition("/")[0]) for path in entries)
        return {name: inflate(containers, values, name) for name in names}


def _room_for(entry: manifest.Entry) -> torch.Tensor | None:
    """torchsnapshot makes all tensors itself but the sharded ones."""
    if not isinstance(entry, manifest.ShardedTensorEntry):
        return None
    ends = [map(sum, zip(shard.offsets, shard.sizes, strict=True)) for shard in entry.shards]
    shape = list(map(max, zip(*ends, strict=True)))
    return torch.empty(shape, dtype=string_to_dtype(entry.shards[0].tensor.dtype))
