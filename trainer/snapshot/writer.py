"""The writer's process: turns staged snapshots into durable files while training goes on."""

import os
import traceback
from collections.abc import Sequence

import torch

from traind.core import process
from traind.core.catalog import checkpoint_folder
from traind.core.channel import Channel
from traind.core.messages import SLOTS, StartWriter, Write, WriteFailed, Written
from traind.core.store import Store, open_store
from traind.trainer.buffer_guard import all_finite
from traind.trainer.snapshot.buffer import Buffer
from traind.trainer.snapshot.shards import write_shard
from traind.trainer.tracebacks import summary


def serve_writes(start: StartWriter, descriptors: list[int]) -> None:
    process.set_name("traind-writer")
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    torch.set_num_threads(1)
    channel, store = Channel(descriptors[0]), open_store(start.store)
    buffers = [Buffer(descriptor) for descriptor in descriptors[1:]]
    while isinstance(order := channel.receive(), Write):
        channel.send(write_snapshot(store, order.checkpoint, buffers[order.slot :: SLOTS]))


def write_snapshot(
    store: Store, checkpoint: str, buffers: Sequence[Buffer]
) -> Written | WriteFailed:
    try:
        shares = [(buffer, buffer.read_index()) for buffer in buffers]
        for buffer, index in shares:
            for name in index.must_be_finite:
                if not all_finite(buffer.tensor(index.tensors[name])):
                    return WriteFailed(f"the weights in {name} are not finite", poisoned=True)
        folder = checkpoint_folder(checkpoint)
        return Written([write_shard(store, f"{folder}/rank-{i.rank}", b, i) for b, i in shares])
    except OSError as error:
        return WriteFailed(str(error))
    except Exception as error:
        traceback.print_exc()
        return WriteFailed(summary(error))
