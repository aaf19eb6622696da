"""Interrupts each framework in mid-epoch, resumes it, and compares with an uninterrupted run."""

import importlib.metadata
import os
import subprocess
import sys
import tempfile
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import torch

SCRIPT = Path(__file__).with_name("train.py")
FRAMEWORKS = ("transformers", "lightning", "accelerate")


@dataclass(frozen=True)
class Result:
    first_exit: int
    weights: dict[str, torch.Tensor]
    samples: Counter[str]
    """How often each was trained on."""


def train(framework: str, resume: str) -> Result:
    """With `resume` other than `none`, the script gets a SIGTERM in its first start."""
    with tempfile.TemporaryDirectory() as folder:
        daemon = ["-m", "traind", "run", str(SCRIPT), "run_dir=run", "api.port=0", "--"]
        command = [sys.executable, *(daemon if resume == "traind" else [str(SCRIPT)])]

        def start(is_interrupted: bool) -> subprocess.CompletedProcess[str]:
            environment = os.environ | {"INTERRUPT": "yes" * is_interrupted}
            arguments = [*command, framework, resume]
            return subprocess.run(
                arguments, cwd=folder, env=environment, capture_output=True, text=True
            )

        first = last = start(resume != "none")
        if resume != "none":
            last = start(False)
        if last.returncode:
            raise RuntimeError(f"{framework} failed:\n{last.stdout}{last.stderr}")
        samples = Counter(Path(folder, "samples").read_text().split())
        return Result(first.returncode, torch.load(Path(folder, "weights.pt")), samples)


def main() -> None:
    print("| Framework | Resume | Exit | Samples repeated | Left out | Largest weight difference |")
    print("|---|---|---|---|---|---|")
    for framework in FRAMEWORKS:
        calm = train(framework, "none")
        for resume, title in {"own": "its own", "traind": "traind"}.items():
            result = train(framework, resume)
            gaps = [(result.weights[name] - w).abs().max() for name, w in calm.weights.items()]
            cells = [
                f"{framework} {importlib.metadata.version(framework)}",
                title,
                "killed" if result.first_exit < 0 else result.first_exit,
                (result.samples - calm.samples).total(),
                (calm.samples - result.samples).total(),
                f"{max(gaps):.2g}",
            ]
            print(f"| {' | '.join(map(str, cells))} |", flush=True)


if __name__ == "__main__":
    main()
