"""A hand-written loop, which saves or restores with a peer when the benchmark says so.

Under torchrun it resumes with DCP, and several ranks use DDP.
"""

import json
import os
import sys
import threading
import time
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.nn.parallel import DistributedDataParallel

from benchmarks import workload
from benchmarks.savers import Finish, Savers
from benchmarks.workload import probe


def main(spec: dict[str, Any], device: str, fused: bool) -> None:
    folder = Path(os.environ["BENCH_SOCKET"]).parent
    torch.set_num_threads(1)
    is_elastic = "TORCHELASTIC_RUN_ID" in os.environ
    if is_elastic:
        dist.init_process_group("gloo")
    else:  # DCP's process mode needs a group
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    model = getattr(workload, spec.pop("_target_").rpartition(".")[2])(**spec).to(device)
    optimizer = workload.adamw(model.parameters(), fused)
    savers = Savers(model, optimizer)
    if is_elastic:
        _resume(model, optimizer, folder / "dcp")
    if dist.get_world_size() > 1:
        model = DistributedDataParallel(model)

    def obey(order: dict[str, Any]) -> None:
        if rows := order.get("rows"):
            model.rows = rows
        if name := order.get("restore"):
            load = savers.prepare_restore(name, folder / name)
            workload.set_cache(folder / name, order["warm"])
            probe.mark("restore")
            load()
            probe.mark("restored")

    probe.on_order = obey
    for batch in torch.utils.data.DataLoader(workload.Tokens(), batch_size=1, shuffle=True):
        optimizer.zero_grad()
        loss = workload.step(model, batch.to(device))
        loss.backward()
        optimizer.step()
        loss.item()
        probe.order["save_after"] = probe.order.get("save_after", 0) - 1
        if probe.order["save_after"] == 0:
            target = folder / probe.order["save"]
            target.mkdir()
            finish = savers.by_name[probe.order["save"]](target)
            threading.Thread(target=_note_durable, args=(finish, folder)).start()


def _note_durable(finish: Finish, folder: Path) -> None:
    finish()
    (folder / "durable.draft").write_text(repr(time.time()))
    (folder / "durable.draft").replace(folder / "durable")


def _resume(model: torch.nn.Module, optimizer: torch.optim.Optimizer, folder: Path) -> None:
    weights, moments = get_state_dict(model, optimizer)
    state = {"model": weights, "optimizer": moments}
    if (folder / ".metadata").exists():
        dcp.load(state, checkpoint_id=folder)
        set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=moments)
    else:
        dcp.save(state, checkpoint_id=folder)


if __name__ == "__main__":
    main(*json.loads(sys.argv[1]))
