"""Lays out the page's charts. The template draws them as SVG, so the page needs no plotting library."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

LEFT, RIGHT, TOP, BOTTOM = 62, 445, 12, 220
MOST_POINTS = 3000


@dataclass
class Series:
    name: str
    x: Any
    y: Any
    colour: str
    kind: str = "line"  # or "dots", or "band" for a closed outline


def _axis(values: np.ndarray, start: int, end: int, whole: bool) -> tuple[Any, list[tuple[float, str]]]:
    """A scale from values to pixels, and about five round ticks on it."""
    low, high = float(values.min()), float(values.max())
    rough = ((high - low) or abs(high) or 1) / 6
    unit = 10 ** math.floor(math.log10(rough))
    step = max(next(unit * size for size in (1, 2, 5, 10) if unit * size >= rough), whole)
    first = math.floor(low / step + 1e-9)
    ticks = np.arange(first, max(math.ceil(high / step - 1e-9), first + 1) + 1) * step

    def scale(value: Any) -> Any:
        return np.round(start + (value - ticks[0]) / (ticks[-1] - ticks[0]) * (end - start), 1)

    return scale, [(scale(tick), f"{tick:g}") for tick in ticks]


def chart(title: str, x_label: str, y_label: str, series: list[Series]) -> dict[str, Any] | None:
    """None if there is nothing to draw."""
    drawn = []
    for one in series:
        points = np.array([one.x, one.y], float)
        points = points[:, np.isfinite(points).all(0)]
        if points.size:
            drawn.append((one, points[:, :: math.ceil(points.shape[1] / MOST_POINTS)]))
    if not drawn:
        return None
    xs, ys = np.concatenate([points for _, points in drawn], axis=1)
    x_scale, x_ticks = _axis(xs, LEFT, RIGHT, whole=x_label == "epoch" and xs.max() > 1)
    y_scale, y_ticks = _axis(ys, BOTTOM, TOP, whole=False)
    shapes = [vars(one) | {"points": list(zip(x_scale(x), y_scale(y)))} for one, (x, y) in drawn]
    frame = {"left": LEFT, "right": RIGHT, "top": TOP, "bottom": BOTTOM}
    return frame | {
        "title": title,
        "x_label": x_label,
        "y_label": y_label,
        "x_ticks": x_ticks,
        "y_ticks": y_ticks,
        "series": shapes,
    }
