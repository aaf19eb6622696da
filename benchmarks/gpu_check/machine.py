"""Describes the machine for the report, and fails if torch cannot compute on the wanted device."""

import os
import platform
import shutil
import subprocess
import sys
import tempfile


def main(device: str) -> None:
    print(f"Python {platform.python_version()} at {sys.executable}, on {platform.platform()}")
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    print(f"{len(os.sched_getaffinity(0))} cores, {memory / 1e9:.0f} GB of memory")
    for folder in (tempfile.gettempdir(), "/dev/shm"):
        print(f"{shutil.disk_usage(folder).free / 1e9:.0f} GB free in {folder}")
    try:
        import torch
    except ImportError as error:
        sys.exit(f"This Python cannot import torch: {error}. Name one that can with PYTHON=.")
    print(f"torch {torch.__version__}, built for CUDA {torch.version.cuda}")
    if device == "cpu":
        print("No GPU is used, so this says nothing about CUDA.")
        return
    if shutil.which("nvidia-smi"):
        query = "--query-gpu=name,driver_version,memory.total,memory.used"
        subprocess.run(["nvidia-smi", query, "--format=csv"])
    try:
        torch.ones(1, device="cuda").sum().item()
    except (AssertionError, RuntimeError) as error:
        sys.exit(f"There is no usable GPU: {error}\nDEVICE=cpu tries the kit without one.")
    print(f"torch computes on {torch.cuda.get_device_name()}")


if __name__ == "__main__":
    main(sys.argv[1])
