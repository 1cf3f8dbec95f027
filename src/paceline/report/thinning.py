"""Fewer points that draw the same picture."""

import numpy as np

from paceline.report.logs import Curve


def by_step(curve: Curve) -> Curve:
    order = np.argsort(curve.steps, kind="stable")
    return Curve(curve.steps[order], curve.values[order])


def extremes(curve: Curve, buckets: int) -> Curve:
    """The ends, and of each bucket the lowest point, the highest, and the first that is not finite."""
    count = len(curve.values)
    if count <= 2 * buckets:
        return curve
    grid = _grid(curve.values, buckets)
    is_finite, starts = np.isfinite(grid), np.arange(len(grid)) * grid.shape[1]
    lows = starts + np.where(is_finite, grid, np.inf).argmin(axis=1)
    highs = starts + np.where(is_finite, grid, -np.inf).argmax(axis=1)
    gaps = (starts + is_finite.argmin(axis=1))[~is_finite.all(axis=1)]
    kept = np.unique(np.minimum(np.concatenate([lows, highs, gaps, [0, count - 1]]), count - 1))
    return Curve(curve.steps[kept], curve.values[kept])


def means(curve: Curve, buckets: int) -> Curve:
    """Of each bucket's finite values, at its middle step."""
    grid, steps = _grid(curve.values, buckets), _grid(curve.steps, buckets)
    is_finite = np.isfinite(grid)
    counts = is_finite.sum(axis=1)
    values = (np.where(is_finite, grid, 0) / np.maximum(counts, 1)[:, None]).sum(axis=1)
    middles = steps[np.arange(len(steps)), np.isfinite(steps).sum(axis=1) // 2]
    return Curve(middles, np.where(counts, values, np.nan))


def _grid(values: np.ndarray, buckets: int) -> np.ndarray:
    """A row for each bucket. NaN fills the last."""
    width = -(-len(values) // buckets)
    return np.pad(values, (0, -len(values) % width), constant_values=np.nan).reshape(-1, width)
