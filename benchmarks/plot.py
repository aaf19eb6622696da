"""Draws each measure as a share of what its target allows."""

from collections.abc import Sequence
from html import escape

from benchmarks.report import Verdict

_LEFT, _UNIT, _ROW, _LONGEST = 250, 200, 24, 2.0


def plot(verdicts: Sequence[Verdict]) -> str:
    width, height, line = _LEFT + _UNIT * _LONGEST + 70, _ROW * (len(verdicts) + 2), _LEFT + _UNIT
    parts = ['<rect width="100%" height="100%" fill="white"/>']
    for row, verdict in enumerate(verdicts, start=2):
        ratio, target = verdict.ratio, verdict.target
        share = (1 - ratio) / (1 - target) if verdict.at_least else ratio / target
        y, length = row * _ROW, _UNIT * min(max(share, 0), _LONGEST)
        colour = "#2b7bba" if verdict.is_met else "#d9622b"
        parts += [
            f'<text x="{_LEFT - 8}" y="{y}" text-anchor="end">{escape(verdict.measure)}</text>',
            f'<rect x="{_LEFT}" y="{y - 13}" width="{length:.0f}" height="17" fill="{colour}"/>',
            f'<text x="{max(_LEFT + length, line) + 6:.0f}" y="{y}">{share:.0%}</text>',
        ]
    parts += [
        f'<path d="M{line} {_ROW + 4}V{height - 14}" stroke="black" stroke-dasharray="4"/>',
        f'<text x="{line}" y="{_ROW - 4}" text-anchor="middle">target; shorter is better</text>',
    ]
    size = f'width="{width:.0f}" height="{height}" font-family="sans-serif" font-size="13"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {size}>', *parts, "</svg>\n"])
