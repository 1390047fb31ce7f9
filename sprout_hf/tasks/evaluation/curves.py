"""Read a run's loss curves, and lay them out as a chart."""

import json
import math
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

from sprout_hf.errors import as_sprout_error
from sprout_hf.storage import Json

_CURVE_POINTS = 200
_WIDTH, _HEIGHT = 300, 130  # of a loss chart


def read_curves(folder: Path) -> dict[str, list[list[float]]]:
    """Return the (step, loss) points of the training and the validation loss of the run in `folder`."""
    path = folder / "metrics.jsonl"
    if not path.is_file():
        return {}
    with as_sprout_error(f"cannot read {path}"):
        lines = [json.loads(line) for line in path.read_text("utf-8").splitlines()]
        return {
            name: [[float(line["step"]), float(line[name])] for line in lines if line.get(name) is not None]
            for name in ("loss", "eval_loss")
        }


def chart(curves: dict[str, list[list[float]]]) -> Json:
    """Return the SVG points of each loss curve, and the ranges of the axes."""
    thinned = {name: _averaged(points) for name, points in curves.items() if points}
    steps, losses = zip(*(point for points in thinned.values() for point in points), strict=True)
    last, low, high = max(*steps, 1), min(losses), max(losses)
    lines = {
        name: " ".join(f"{_WIDTH * x / last:.1f},{_HEIGHT * (high - y) / (high - low or 1):.1f}" for x, y in points)
        for name, points in thinned.items()
    }
    return {"lines": lines, "last": round(last), "low": low, "high": high, "width": _WIDTH, "height": _HEIGHT}


def _averaged(points: Sequence[Sequence[float]]) -> list[tuple[float, float]]:
    size = math.ceil(len(points) / _CURVE_POINTS)
    groups = [points[start : start + size] for start in range(0, len(points), size)]
    return [(group[-1][0], fmean(y for _, y in group)) for group in groups]
