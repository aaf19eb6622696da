"""Medians, spread, ratios, and whether a target holds."""

import operator
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

Samples = Mapping[str, Sequence[float]]


@dataclass(frozen=True)
class Verdict:
    measure: str
    ours: float
    against: str
    theirs: float
    target: float
    unit: str = "s"
    at_least: bool = False

    @property
    def ratio(self) -> float:
        return self.ours / self.theirs

    @property
    def is_met(self) -> bool:
        """Noise can make a peer's added time negative, and then the ratio proves nothing."""
        holds = operator.ge if self.at_least else operator.le
        return self.theirs > 0 and bool(holds(self.ratio, self.target))

    def row(self) -> str:
        target = f"{'≥' if self.at_least else '≤'} {self.target:g}"
        cells = [self.measure, f"{self.ours:.3g} {self.unit}"]
        cells += [f"{self.against}: {self.theirs:.3g} {self.unit}", f"{self.ratio:.3g}", target]
        return f"| {' | '.join(cells)} | {'met' if self.is_met else '**missed**'} |"


def show(title: str, samples: Samples, unit: str = "s") -> dict[str, float]:
    """Prints each contender's median and range, and returns the medians."""
    medians = {name: statistics.median(values) for name, values in samples.items()}
    print(f"\n{title}, in {unit}: median (least to most)")
    for name, values in samples.items():
        spread = f"({min(values):.4g} to {max(values):.4g}, n={len(values)})"
        print(f"  {name:28}{medians[name]:10.4g}  {spread}", flush=True)
    return medians


def against_best(
    measure: str, medians: Mapping[str, float], ours: str, peers: Sequence[str], target: float
) -> Verdict:
    best = min(peers, key=medians.__getitem__)
    return Verdict(measure, medians[ours], best, medians[best], target)
