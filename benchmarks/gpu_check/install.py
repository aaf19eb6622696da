"""Installs the working tree and the wheels in a new venv that sees this Python's packages."""

import importlib.util
import os
import subprocess
import sys
import sysconfig
import tempfile
import venv
from pathlib import Path

from benchmarks.gpu_check import ROOT, WHEELS

VENV = ROOT / ".venv-gpu"
PYTHON = VENV / "bin" / "python"
_CHOSEN_FOR_TORCH = ("numpy", "setuptools")
"""The system's copies of these stay in use, since they were chosen to fit its torch."""


def main() -> None:
    wheels = {wheel.name.partition("-")[0]: wheel for wheel in sorted(WHEELS.glob("*.whl"))}
    if "pip" not in wheels:
        sys.exit(f"{WHEELS} is not filled. Run `make wheels` on a machine with a network first.")
    venv.create(VENV, clear=True, symlinks=True)
    kept = [name for name in _CHOSEN_FOR_TORCH if importlib.util.find_spec(name)]
    # pip runs from its own wheel, because some systems cannot put it in a venv.
    install: list[str | Path] = [PYTHON, wheels["pip"] / "pip", "install", "--quiet", "--no-deps"]
    install += ["--no-index", f"--find-links={WHEELS}", "--no-compile", "--no-cache-dir", ROOT]
    install += [wheel for name, wheel in wheels.items() if name not in kept]
    with tempfile.TemporaryDirectory() as scratch:
        # In its usual build folder, setuptools would find and pack files that were since deleted.
        settings = Path(scratch, "setuptools.cfg")
        settings.write_text(f"[build]\nbuild_base = {scratch}/build\n")
        environment = {k: v for k, v in os.environ.items() if not k.startswith("PIP_")}
        environment |= {"DIST_EXTRA_CONFIG": str(settings), "PIP_CONFIG_FILE": os.devnull}
        done = subprocess.run(install, env=environment, capture_output=True, text=True)
    if done.returncode:
        remedy = f"make wheels WHEELS_PYTHON={sysconfig.get_python_version()}"
        sys.exit(f"{done.stdout}{done.stderr}pip failed. Are the wheels those of `{remedy}`?")
    _share_packages()
    print(f"Installed traind in {VENV}, with the system's {', '.join(['torch', *kept])}.")


def _share_packages() -> None:
    """`--system-site-packages` would miss them if this Python is itself in a venv."""
    folders = [folder for folder in sys.path if Path(folder).is_dir() and Path(folder) != ROOT]
    own = sysconfig.get_path("purelib", "venv", vars={"base": str(VENV)})
    lines = (f"import site; site.addsitedir({folder!r})\n" for folder in folders)
    Path(own, "system.pth").write_text("".join(lines))


if __name__ == "__main__":
    main()
