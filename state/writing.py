"""The writer's process: turns staged snapshots into durable files while training goes on."""

import os
import traceback
from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch

from traind.core import process
from traind.core.catalog import checkpoint_folder
from traind.core.channel import Channel
from traind.core.messages import SLOTS, StartWriter, Write, WriteFailed, Written
from traind.core.store import Store, open_store
from traind.trainer.buffer_guard import all_finite
from traind.state.buffer import Buffer, Index
from traind.state.shards import write_shard
from traind.state.unchanged import Changes
from traind.worker.tracebacks import summary


def serve_writes(start: StartWriter, descriptors: list[int]) -> None:
    process.set_name("traind-writer")
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    torch.set_num_threads(1)
    channel, store = Channel(descriptors[0]), open_store(start.store, reads_once=True)
    buffers = [Buffer(descriptor) for descriptor in descriptors[1:]]
    changes = Changes(store)
    while isinstance(order := channel.receive(), Write):
        channel.send(write_snapshot(store, order, buffers[order.slot :: SLOTS], changes))


def write_snapshot(
    store: Store, order: Write, buffers: Sequence[Buffer], changes: Changes
) -> Written | WriteFailed:
    try:
        shards, folder = [], checkpoint_folder(order.checkpoint)
        with ThreadPoolExecutor(1) as checker:
            for buffer in buffers:
                index = buffer.read_index()
                reused = changes.unchanged(buffer, index, order)
                checking = checker.submit(_first_not_finite, buffer, index, reused)
                shard = write_shard(store, f"{folder}/rank-{index.rank}", buffer, index, reused)
                if name := checking.result():
                    return WriteFailed(f"the weights in {name} are not finite", poisoned=True)
                changes.note(buffer, index, shard)
                shards.append(shard)
        return Written(shards)
    except OSError as error:
        return WriteFailed(str(error))
    except Exception as error:
        traceback.print_exc()
        return WriteFailed(summary(error))


def _first_not_finite(buffer: Buffer, index: Index, checked: Collection[str]) -> str | None:
    names = (name for name in index.must_be_finite if name not in checked)
    return next(
        (name for name in names if not all_finite(buffer.tensor(index.tensors[name]))), None
    )
