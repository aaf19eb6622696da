"""`make wheels` and `make gpu-check`: all that can be learnt in a few minutes with a GPU.

This runs before anything is installed, so it uses only the standard library.
"""

from pathlib import Path

ROOT = Path(__file__).parents[2]
WHEELS = ROOT / "wheels"
