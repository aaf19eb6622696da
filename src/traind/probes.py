"""Record what numbers cannot show, from a step function, a model or a hook.

The calls return at once unless the config has `probes` and this step is one that records. Values
are gathered over micro-batches and ranks, and stored under `train/NAME`, `val/NAME` or `test/NAME`.
"""

from typing import Any

from traind.trainer.features import probes as _probes

__all__ = ["active", "counts", "histogram", "image", "text", "video"]


def active() -> bool:
    """Whether probes are being recorded now. Ask before computing something only for them."""
    return _probes.recording is not None


def image(name: str, pixels: Any) -> None:
    """Shaped (H, W), (C, H, W) or (N, C, H, W); floats from 0 to 1, or bytes."""
    _probes.record("image", name, pixels)


def video(name: str, frames: Any) -> None:
    """Shaped (T, C, H, W); floats from 0 to 1, or bytes."""
    _probes.record("video", name, frames)


def text(name: str, content: str) -> None:
    _probes.record("text", name, content)


def histogram(name: str, values: Any) -> None:
    _probes.record("histogram", name, values)


def counts(name: str, categories: Any) -> None:
    """How often each integer or text occurs. Both the counts and their shares are stored."""
    _probes.record("counts", name, categories)
