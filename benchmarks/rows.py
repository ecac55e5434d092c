"""What a run finds, and how it is printed."""

import statistics
from dataclasses import dataclass, field

from benchmarks.contenders import BARE, US


@dataclass
class Row:
    """One line of the results: `value` against its target, and the figures behind it."""

    group: str
    name: str
    value: float
    unit: str
    at_least: float | None = None
    at_most: float | None = None
    figures: dict[str, float] = field(default_factory=dict)
    figure_unit: str = "ms"
    samples: dict[str, list[float]] = field(default_factory=dict)
    """Every repeat behind a figure that is a median."""

    @property
    def met(self) -> bool:
        if self.at_least is not None:
            return self.value >= self.at_least
        return self.at_most is None or self.value <= self.at_most

    def __str__(self) -> str:
        target = f">= {self.at_least}" if self.at_least is not None else f"<= {self.at_most}"
        verdict = f"target {target}: {'met' if self.met else 'MISSED'}"
        if self.at_least is None and self.at_most is None:
            verdict = "no target"
        figures = ", ".join(f"{name} {value:,.1f}" for name, value in self.figures.items())
        details = f"\n    {figures} ({self.figure_unit})" if figures else ""
        return f"{self.name}: {self.value:.2f} {self.unit} ({verdict}){details}"


def speedup(group: str, name: str, seconds: dict[str, list[float]], target: float) -> Row:
    """Our median time against that of the fastest other contender."""
    samples = {who: [round(1000 * s, 3) for s in values] for who, values in seconds.items()}
    medians = {who: statistics.median(values) for who, values in samples.items()}
    peer = min((who for who in medians if who not in (US, BARE)), key=medians.__getitem__)
    value = medians[peer] / medians[US]
    return Row(group, name, value, f"x {peer}", at_least=target, figures=medians, samples=samples)
