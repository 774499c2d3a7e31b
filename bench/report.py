"""Turns measurements into tables and a chart."""

import math
import statistics
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

OURS = "tinsmith"
GENERATED = "generated"  # Tinsmith with no vendor library
ROUTES = ("backend", "tiny")  # PyTorch programs on Tinsmith: by torch.compile, and on the device
OWN = (OURS, GENERATED, *ROUTES)
TITLES = {"tinsmith": "Tinsmith", "torch": "PyTorch", "compile": "torch.compile", "jax": "JAX", "tinygrad": "tinygrad"}
LABEL_WIDTH, COLUMN_WIDTH = 44, 14


@dataclass
class Row:
    """One case, and for each library its result or its error."""

    label: str
    results: dict[str, dict[str, Any]] = field(default_factory=dict)
    limit_seconds: float = 0.0
    tolerance: float = 0.0  # of the largest value in the answer

    def values(self, key: str) -> dict[str, float]:
        return {library: result[key] for library, result in self.results.items() if key in result}

    def best_peer(self, key: str = "seconds") -> float | None:
        return min((value for library, value in self.values(key).items() if library not in OWN), default=None)

    def ratio(self, key: str = "seconds", library: str = OURS) -> float | None:
        """The best peer's figure over ours, so more is better."""
        best, ours = self.best_peer(key), self.values(key).get(library)
        return best / ours if best and ours else None

    def faults(self) -> dict[str, str]:
        """Errors, and answers that differ from the first peer's."""
        found = {library: result["error"] for library, result in self.results.items() if "error" in result}
        answers = {library: np.array(answer) for library, answer in self.values("answer").items()}
        reference = next((library for library in answers if library not in OWN), None)
        for library, answer in answers.items() if reference else ():
            expected = answers[reference]
            gap = np.abs(answer - expected).max() / np.abs(expected).max() if answer.shape == expected.shape else np.inf
            if not gap <= self.tolerance:
                found[library] = f"its answer differs from {TITLES.get(reference, reference)}'s by {gap:.1e}"
        return found


def milliseconds(seconds: float) -> str:
    value = 1000 * seconds
    return f"{value:.{max(0, 2 - math.floor(math.log10(value)))}f}"


def megabytes(count: float) -> str:
    return f"{count / 1e6:.1f}"


class Table:
    """Prints one figure of each row, for each library, as the rows arrive."""

    def __init__(
        self, title: str, libraries: list[str], key: str, show: Callable[[float], str] = milliseconds, ours: str = OURS
    ) -> None:
        self.libraries, self.key, self.show, self.ours = libraries, key, show, ours
        print()
        self.print_cells(title, [TITLES.get(name, name) for name in libraries] + ["best peer / us", "of the limit"])

    def print_cells(self, label: str, cells: list[str]) -> None:
        print(label.ljust(LABEL_WIDTH), *(cell.rjust(COLUMN_WIDTH) for cell in cells), flush=True)

    def add(self, row: Row) -> None:
        values, ratio = row.values(self.key), row.ratio(self.key, self.ours)
        cells = [self.show(values[name]) if name in values else "-" for name in self.libraries]
        cells.append(f"{ratio:.2f}x" if ratio else "")
        if self.key == "seconds" and row.limit_seconds and OURS in values:
            cells.append(f"{row.limit_seconds / values[OURS]:.0%}")
        self.print_cells(row.label, cells)


def print_faults(row: Row) -> None:
    for library, fault in row.faults().items():
        print(f"  ! {TITLES.get(library, library)}: {fault}", flush=True)


def print_mean(rows: list[Row], least_seconds: float) -> None:
    """Cases that the best peer does in under `least_seconds` time the dispatch, not the kernels, and stay out."""
    counted = [row for row in rows if (row.best_peer() or 0) >= least_seconds]
    for library, title in (OURS, "geometric mean"), (GENERATED, "with generated kernels alone, geometric mean"):
        ratios = {row.label: ratio for row in counted if (ratio := row.ratio(library=library))}
        if len(ratios) > 1:
            worst = min(ratios, key=ratios.__getitem__)
            mean = statistics.geometric_mean(ratios.values())
            print(f"{title} of {len(ratios)} cases: {mean:.2f}x; lowest: {ratios[worst]:.2f}x, {worst}")


def draw_chart(rows: list[Row], path: str) -> None:
    """Bars of each library's speed, as a multiple of PyTorch's."""
    from matplotlib.figure import Figure  # only the chart needs it

    rows = [row for row in rows if "torch" in row.values("seconds")]
    libraries = [name for name in TITLES if any(name in row.values("seconds") for row in rows)]
    colours = dict(zip(TITLES, ["#d9480f", "#495057", "#868e96", "#4c8fd6", "#ced4da"]))
    figure = Figure(figsize=(8, 1 + 0.11 * len(rows) * (len(libraries) + 1)), layout="constrained")
    axes = figure.subplots()
    for place, library in enumerate(libraries):
        times = [row.values("seconds") for row in rows]
        speeds = [each["torch"] / each.get(library, math.inf) for each in times]
        heights = np.arange(len(rows)) * (len(libraries) + 1) + place
        bars = axes.barh(heights, speeds, height=1, color=colours[library], label=TITLES[library])
        if library == OURS:
            axes.bar_label(bars, fmt="%.2f", padding=2, fontsize=8)
    middles = np.arange(len(rows)) * (len(libraries) + 1) + (len(libraries) - 1) / 2
    axes.set_yticks(middles, [row.label for row in rows], fontsize=8)
    axes.axvline(1, color="black", linewidth=0.5)
    axes.invert_yaxis()
    axes.margins(x=0.08, y=0.01)
    axes.set_xlabel("speed as a multiple of PyTorch eager's; longer is faster")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=len(libraries), frameon=False)
    figure.savefig(path)
