"""Collects what user code hands to `traind.probes`, and merges it over the ranks."""

import base64
import io
from collections import Counter
from typing import Any

import numpy as np
import torch

from traind.core.config.features import ProbesConfig
from traind.core.errors import UsageError
from traind.core.extras import optional_import
from traind.core.probes import Histogram, Media, Probe, ProbeKind, ProbeSet
from traind.worker.group import Group

_BINS = 50
_FRAME_MILLISECONDS = 125


class Recording:
    """What this rank has been handed since `start`, by the probe's name."""

    def __init__(self, max_items: int) -> None:
        self.max_items = max_items
        self.items: dict[str, tuple[ProbeKind, list[Any]]] = {}


recording: Recording | None = None


def record(kind: ProbeKind, name: str, value: Any) -> None:
    if recording is None:
        return
    first_kind, items = recording.items.setdefault(name, (kind, []))
    if kind != first_kind:
        raise UsageError(f"the probe '{name}' is recorded both as {first_kind} and as {kind}")
    if kind == "histogram":
        items.append(torch.as_tensor(value).detach().double().cpu().flatten().numpy().copy())
    elif kind == "counts":
        listed = value.flatten().tolist() if hasattr(value, "flatten") else value
        items.append(Counter(map(str, [listed] if isinstance(listed, str | int) else listed)))
    elif kind == "text":
        items += [str(value).encode(errors="replace").decode()][: recording.max_items - len(items)]
    elif len(items) < recording.max_items:
        frames = _as_frames(name, value)
        clips = [frames] if kind == "video" else list(frames[:, None])
        items += [_encode(clip, kind) for clip in clips[: recording.max_items - len(items)]]


def start(config: ProbesConfig | None) -> None:
    global recording
    recording = Recording(config.max_items) if config else None


def finish(group: Group, step: int, mode: str) -> ProbeSet | None:
    """Every rank must call this after `start`."""
    global recording
    own, recording = recording, None
    if own is None:
        return None
    merged: dict[str, tuple[ProbeKind, list[Any]]] = {}
    for rank_items in group.gather(own.items):
        for name, (kind, items) in rank_items.items():
            merged.setdefault(name, (kind, []))[1].extend(items)
    probes = {
        f"{mode}/{n}": _merge(kind, items, own.max_items) for n, (kind, items) in merged.items()
    }
    return ProbeSet(step=step, mode=mode, probes=probes) if probes else None


def _merge(kind: ProbeKind, items: list[Any], max_items: int) -> Probe:
    if kind == "text":
        return Probe(kind=kind, texts=items[:max_items])
    if kind == "counts":
        counts = dict(sorted(sum(items, Counter()).items()))
        total = sum(counts.values())
        return Probe(kind=kind, counts=counts, shares={key: n / total for key, n in counts.items()})
    if kind != "histogram":
        return Probe(kind=kind, media=items[:max_items])
    values = np.concatenate(items)
    finite = values[np.isfinite(values)]
    heights, edges = np.histogram(finite, _BINS)
    histogram = Histogram(
        edges=edges.tolist(),
        counts=heights.tolist(),
        sum=finite.sum(),
        sum_of_squares=np.square(finite).sum(),
        nonfinite=len(values) - len(finite),
    )
    return Probe(kind=kind, histogram=histogram)


def _as_frames(name: str, value: Any) -> np.ndarray:
    """Convert images to bytes of the shape (N, H, W, C)."""
    pixels = torch.as_tensor(value).detach().cpu()
    shape = tuple(pixels.shape)
    pixels = pixels.reshape((1,) * (4 - pixels.ndim) + shape)
    if len(shape) < 2 or pixels.ndim != 4 or pixels.shape[1] not in (1, 3, 4):
        raise UsageError(
            f"the probe '{name}' has shape {shape}, not (N, C, H, W) with 1, 3 or 4 channels"
        )
    if pixels.is_floating_point():
        pixels = (pixels.float().nan_to_num().clamp(0, 1) * 255).round()
    return pixels.to(torch.uint8).permute(0, 2, 3, 1).numpy()


def _encode(frames: np.ndarray, kind: str) -> Media:
    pillow = optional_import("PIL.Image", "a probe with images")
    first, *rest = (pillow.fromarray(f[..., 0] if f.shape[-1] == 1 else f) for f in frames)
    file = io.BytesIO()
    if kind == "video":
        first.save(
            file, "GIF", save_all=True, append_images=rest, duration=_FRAME_MILLISECONDS, loop=0
        )
    else:
        first.save(file, "PNG")
    return Media(
        media_type="image/gif" if kind == "video" else "image/png",
        width=first.width,
        height=first.height,
        base64=base64.b64encode(file.getvalue()).decode(),
    )
