"""Downloads all that `make gpu-check` installs, for a machine that has torch and no network."""

import argparse
import re
import shutil
import subprocess
import sys
import tempfile
import tomllib
import zipfile
from pathlib import Path

from benchmarks.gpu_check import ROOT, WHEELS

_MOST_BYTES = 60_000_000
# pip matches these exactly. torch's own wheels need glibc 2.28.
_PLATFORMS = ["manylinux2014_x86_64", *(f"manylinux_2_{minor}_x86_64" for minor in range(17, 29))]


def main() -> None:
    parser = argparse.ArgumentParser(prog="make wheels", description=__doc__)
    parser.add_argument("python_version", help="That of the machine with the GPU, such as 3.12.")
    version = parser.parse_args().python_version
    with tempfile.TemporaryDirectory() as scratch:
        requirements = _requirements()
        torch, found = _empty_torch(Path(scratch), requirements), Path(scratch, "found")
        command = [sys.executable, "-m", "pip", "download", "--quiet", "--only-binary=:all:"]
        command += [f"--python-version={version}", *(f"--platform={each}" for each in _PLATFORMS)]
        if subprocess.run([*command, f"--dest={found}", torch, *requirements]).returncode:
            sys.exit(f"pip could not download the wheels for Python {version}")
        (found / torch.name).unlink()
        sizes = [wheel.stat().st_size for wheel in found.iterdir()]
        summary = f"{len(sizes)} wheels for Python {version} take {sum(sizes) / 1e6:.1f} MB"
        if sum(sizes) >= _MOST_BYTES:
            sys.exit(f"{summary}, and must stay under {_MOST_BYTES / 1e6:.0f} MB")
        shutil.rmtree(WHEELS, ignore_errors=True)
        shutil.move(found, WHEELS)
    print(f"{summary}, in {WHEELS}")


def _requirements() -> list[str]:
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())
    return [
        *settings["build-system"]["requires"],
        *settings["project"]["dependencies"],
        *settings["dependency-groups"]["gpu-check"],
    ]


def _empty_torch(folder: Path, requirements: list[str]) -> Path:
    """pip cannot leave out one dependency. Given this wheel, it fetches no torch and no CUDA."""
    (version,) = re.findall(r"^torch>=([\d.]+)", "\n".join(requirements), re.MULTILINE)
    path, info = folder / f"torch-{version}-py3-none-any.whl", f"torch-{version}.dist-info"
    with zipfile.ZipFile(path, "w") as wheel:
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\n")
        metadata = f"Metadata-Version: 2.1\nName: torch\nVersion: {version}\n"
        wheel.writestr(f"{info}/METADATA", metadata)
    return path


if __name__ == "__main__":
    main()
