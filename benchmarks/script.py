"""A user's script, which the benchmark runs under traind and, with no traind in it, on its own."""

import json
import sys
from typing import Any

import torch
from torch.utils.data import DataLoader

from benchmarks import workload


def main(spec: dict[str, Any], device: str, workers: int, is_attached: bool) -> None:
    workload.probe.mark("set-up")
    model = getattr(workload, spec.pop("_target_").rpartition(".")[2])(**spec).to(device)
    optimizer = workload.adamw(model.parameters())
    loader = DataLoader(workload.Tokens(), shuffle=True, num_workers=workers)

    def train(batch: torch.Tensor) -> torch.Tensor:
        optimizer.zero_grad()
        loss = workload.step(model, batch.to(device))
        loss.backward()
        optimizer.step()
        return loss

    if is_attached:
        import traind

        run = traind.attach(model=model, optimizer=optimizer)
        for batch in run.batches(loader):
            run.log(loss=train(batch))
    else:
        for batch in loader:
            train(batch)


if __name__ == "__main__":
    import torch._dynamo  # a rank has it already, so it is no part of the set-up here either

    main(*json.loads(sys.argv[1]))
