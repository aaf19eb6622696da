"""The device, threads and kernels that a process computes with."""

import os
import sys
from typing import Any

import torch

from traind.core.config.loading import Config
from traind.core.config.schema import Settings


def set_up_process(config: Config, local_rank: int) -> torch.device:
    """Call this before any of the user's code is imported."""
    train, ranks = config.settings.train, config.settings.cluster.ranks_per_node
    os.chdir(config.folder)
    sys.path.insert(0, str(config.folder))
    if train.threads or "OMP_NUM_THREADS" not in os.environ:
        cores = min(torch.get_num_threads(), len(os.sched_getaffinity(0)))
        torch.set_num_threads(train.threads or max(1, cores // ranks))
    if train.deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)

    if train.device == "cpu" or (train.device == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    found = torch.cuda.device_count()
    if found == 0:
        raise config.source.error(("train", "device"), f"torch {torch.__version__} finds no GPU")
    if found < ranks:
        cause = f"{ranks} ranks need {ranks} GPUs, and there are {found}; or set train.device=cpu"
        raise config.source.error(("cluster", "ranks_per_node"), cause)
    torch.cuda.set_device(local_rank)
    return torch.device("cuda", local_rank)


def describe_platform(device: torch.device, ranks: int, settings: Settings) -> dict[str, Any]:
    """What has to stay the same for a resume to be exact."""
    on_gpu = device.type == "cuda"
    return {
        "ranks": ranks,
        "device": (
            torch.cuda.get_device_name(device)
            if on_gpu
            else f"CPU with {torch.backends.cpu.get_cpu_capability()}"
        ),
        "threads": torch.get_num_threads(),
        "train.compile": settings.train.compile,
        "cluster.strategy": settings.cluster.strategy if ranks > 1 else None,
        "torch": str(torch.__version__),
    }
