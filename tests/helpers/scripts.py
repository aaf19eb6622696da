"""Runs a script under traind, and the same script with traind taken out of it on its own."""

import json
import multiprocessing
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

from tests.harness import EXTRAS, PATIENCE, USER_CODE, Project, assert_same_state
from traind.daemon.records.opening import read_records

# A snapshot at every boundary, so that a rank which dies resumes at the one just before.
EVERY_STEP = ("checkpoint.every_steps=1", "checkpoint.max_wait_seconds=60")

FRAMEWORKS = (*EXTRAS, "transformers.trainer", "transformers.models.gpt2.modeling_gpt2")
"""To preload, or each new rank would take seconds to import them."""

_WITHOUT_TRAIND = {
    r"import traind\n": "",
    r"run = traind\.attach\(.*": "run = __import__('types').SimpleNamespace(state={})",
    r"(traind\.attach|run\.log)\(.*": "pass",
    r"run\.(epochs|steps)\(": "range(",
    r"run\.enumerate\(": "enumerate(",
    r"run\.batches\(": "(",
}
_RUN_ALONE = """
import os, runpy, sys
os.chdir(folder); os.environ.update(environment); sys.argv = argv; sys.path.insert(0, code)
import multiprocessing; multiprocessing.set_start_method("fork", force=True)
runpy.run_path(argv[0], run_name="__main__")
assert "traind" not in sys.modules
"""


class Script(Project):
    """A project whose run is `traind run FILE -- ARGUMENTS`."""

    def __init__(self, folder, arguments=(), file="loops.py", text=None, preload=()):
        super().__init__(folder, preload=preload)
        self.file, self.arguments = self.folder / file, list(arguments)
        self.run_dir = self.folder / "runs" / self.file.stem
        self.store = self.run_dir / "store"
        if text:
            self.file.write_text(text)

    def spawn(self, command, environment=(), **options):
        return super().spawn(command, environment, **{"cwd": self.folder} | options)

    def start(self, *arguments, prefix=()):
        return super().start("api.port=0", *arguments, "--", *self.arguments, prefix=prefix)

    def run_dying(self, lives, *arguments):
        """Its last rank is killed again and again, after so many steps in turn."""
        self.environment["TOY_LIVES"] = lives
        output = self.run(*EVERY_STEP, *arguments)
        del self.environment["TOY_LIVES"]
        return [int(step) for step in re.findall(r"resumed at step (\d+)", output)], output

    def origin(self):
        return read_records(self.run_dir).catalog.newest.origin

    def assert_survives(self, expected, *arguments, lives="1,1,1,1,2"):
        """Mostly it dies after one step. Longer lives show that a resumed process saves rightly."""
        resumes, output = self.run_dying(lives, *arguments)
        lengths = list(map(int, lives.split(",")))
        assert len(resumes) >= max(1, self.status()["step"] * len(lengths) // sum(lengths) - 2), (
            output
        )
        self.assert_ends_as(expected)

    def assert_ends_as(self, expected):
        assert_same_state(results_in(self.folder), expected)


def _path_with(folder):
    return os.pathsep.join([str(folder), *filter(None, [os.environ.get("PYTHONPATH")])])


def results_in(folder):
    files = sorted(Path(folder).glob("result.*.pt"))
    assert files
    return [torch.load(file, weights_only=False) for file in files]


def without_traind(text):
    for pattern, plain in _WITHOUT_TRAIND.items():
        text = re.sub(pattern, plain, text)
    assert not re.search(r"traind\.\w|\brun\.(?!state)\w+\(", text)
    return text


_known = {}


def unmodified(arguments, ranks=None, file=USER_CODE / "loops.py", **environment):
    """The results of the script with no traind in it: under torchrun if there are `ranks`."""
    key = json.dumps([arguments, ranks, str(file), environment])
    if key not in _known:
        with tempfile.TemporaryDirectory() as folder:
            plain = Path(folder, "plain.py")
            plain.write_text(without_traind(Path(file).read_text()))
            argv = [str(plain), *arguments]
            if ranks or environment.get("TOY_DEVICE") == "cuda":
                launcher = ["-m", "torch.distributed.run", "--nproc-per-node", str(ranks)]
                launcher += ["--local-addr", "127.0.0.1", "--standalone"]
                environment |= {"PYTHONPATH": _path_with(USER_CODE), "GLOO_SOCKET_IFNAME": "lo"}
                command = [sys.executable, *(launcher if ranks else []), *argv]
                subprocess.run(command, cwd=folder, env=os.environ | environment, check=True)
            else:
                _run_alone(argv, folder, environment)
            _known[key] = results_in(folder)
    return _known[key]


def _run_alone(argv, folder, environment):
    """In a fork of an interpreter that has done the slow imports, and has never seen traind."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch", "torch._dynamo", *FRAMEWORKS])
    names = {"argv": argv, "folder": folder, "environment": environment, "code": str(USER_CODE)}
    process = context.Process(target=exec, args=(_RUN_ALONE, names))
    process.start()
    process.join(PATIENCE)
    assert process.exitcode == 0
