"""Chooses the few points that stand for many, so that no spike and no NaN disappears."""

import numpy as np
from numpy.typing import NDArray

POINT = np.dtype([("step", "<i8"), ("value", "<f8")])
Points = NDArray[np.void]
Indices = NDArray[np.int64]

EXTREMES = 5
"""A stretch has a first NaN, infinity and minus infinity, and a highest and lowest finite value."""


def summarize(points: Points, size: int) -> Points:
    """`EXTREMES` points for each `size`, in order. A stretch that lacks a kind repeats a point."""
    found = _extremes(points, np.arange(0, len(points), size))
    found = np.where(found < len(points), found, found.min(axis=1, keepdims=True))
    return points[np.sort(found, axis=1).ravel()]


def longest_summary(count: int, limit: int) -> int:
    """How many of `count` points one summary may stand for, if `thin` is to keep `limit`."""
    return max(1, count // _most_stretches(limit))


def thin(points: Points, positions: Indices, limit: int) -> Points:
    """At most `limit` points: both ends, and the extremes of stretches of about equal length.

    `positions` counts from 0 along the whole series. The points of a summary share its start.
    """
    last, stretches = len(points) - 1, _most_stretches(limit)
    while True:
        stretch = positions * stretches // (positions[last] + 1)
        found = _extremes(points, np.flatnonzero(np.diff(stretch, prepend=-1)))
        by_priority = np.concatenate([[last], found[found <= last], [0]])
        _, firsts = np.unique(points["step"][by_priority], return_index=True)
        if len(firsts) <= limit or stretches == 1:
            kept: Points = points[np.sort(by_priority[np.sort(firsts)[:limit]])]
            return kept
        # Values that are not finite take room, so the stretches have to be longer.
        stretches = max(1, stretches * (limit - 2) // (len(firsts) - 2))


def _most_stretches(limit: int) -> int:
    return max(1, (limit - 2) // 2)


def _extremes(points: Points, starts: Indices) -> Indices:
    """A row of indices for each stretch, with `len(points)` for a kind that it lacks."""
    values, count = points["value"], len(points)
    finite = np.where(np.isfinite(values), values, np.nan)
    lengths = np.diff(starts, append=count)
    kinds = np.stack(
        [
            np.isnan(values),
            values == np.inf,
            values == -np.inf,
            finite == np.repeat(np.fmax.reduceat(finite, starts), lengths),
            finite == np.repeat(np.fmin.reduceat(finite, starts), lengths),
        ]
    )
    return np.minimum.reduceat(np.where(kinds, np.arange(count), count), starts, axis=1).T
