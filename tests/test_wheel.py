"""The package as users get it: built from the sdist, and used far from the checkout."""

import json
import os
import subprocess
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
FOLDERS = ("api", "cli", "core", "daemon", "integrations", "state", "trainer", "worker")


def test_the_wheel_has_every_file_and_trains_the_starter(tmp_path):
    def python(*arguments, **environment):
        command = [sys.executable, *map(str, arguments)]
        options = {"cwd": tmp_path, "env": os.environ | environment, "text": True}
        return subprocess.run(command, stdout=subprocess.PIPE, check=True, **options).stdout

    python("-m", "build", "--no-isolation", "--outdir", "dist", ROOT)
    with zipfile.ZipFile(*tmp_path.glob("dist/*.whl")) as wheel:
        packed = {name for name in wheel.namelist() if ".dist-info/" not in name}
        wheel.extractall(tmp_path / "site")
    sources = (path for folder in FOLDERS for path in (ROOT / folder).rglob("*"))
    wanted = (path for path in sources if path.is_file() and "__pycache__" not in path.parts)
    assert {f"traind/{path.relative_to(ROOT)}" for path in wanted} <= packed
    assert {name.partition("/")[0] for name in packed} == {"traind"}

    installed = {"PYTHONPATH": str(tmp_path / "site")}
    where = python("-c", "import traind.api.dashboard as d; print(d.__file__)", **installed)
    assert where.startswith(str(tmp_path))
    python("-m", "traind", "init", "demo", **installed)
    short = ["train.max_steps=2", "data.val.samples=8", "api.port=0"]
    python("-m", "traind", "run", "demo/run.yaml", *short, **installed)
    status = json.loads(python("-m", "traind", "status", "demo/runs/run", "--json", **installed))
    assert (status["state"], status["step"]) == ("finished", 2)
