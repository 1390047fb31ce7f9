"""Read a run's loss curves, and lay out the charts of a report."""

import json
import math
from collections.abc import Iterable, Sequence
from itertools import accumulate
from pathlib import Path
from statistics import fmean

from sprout_hf.errors import as_sprout_error
from sprout_hf.storage import Json
from sprout_hf.tasks.scoring.answers import CERTAIN_PERCENTAGES
from sprout_hf.tasks.scoring.intervals import FEWEST_ROWS

_CURVE_POINTS = 200
_SIZE: Json = {"width": 300, "height": 130}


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


def loss_chart(models: Sequence[Json]) -> Json | None:
    """Return one chart of all models' losses: the SVG points of each curve, and the ranges of the axes."""
    curves = {
        (index, name): _averaged(points)
        for index, model in enumerate(models)
        for name, points in model["curves"].items()
        if points
    }
    if not curves:
        return None
    steps, losses = zip(*(point for points in curves.values() for point in points), strict=True)
    # The first steps' losses are so high that on a linear axis all runs would seem to end alike.
    is_logarithmic = min(losses) > 0
    scale = math.log if is_logarithmic else float
    last, low, high = max(*steps, 1), scale(min(losses)), scale(max(losses))
    lines = [
        {
            "model": index,
            "name": name,
            "points": _as_svg((x / last, (scale(y) - low) / (high - low or 1)) for x, y in points),
        }
        for (index, name), points in curves.items()
    ]
    return _SIZE | {"lines": lines, "last": round(last), "low": min(losses), "high": max(losses), "log": is_logarithmic}


def certainty_chart(samples: Sequence[Json]) -> Json | None:
    """Return a chart of the share that is wholly right, against the share of the most certain rows that is kept."""
    scored = [sample for sample in samples if "is_right" in sample and sample["probability"] is not None]
    if len(scored) < FEWEST_ROWS:
        return None
    scored.sort(key=lambda sample: -sample["probability"])
    right = list(accumulate(int(sample["is_right"]) for sample in scored))
    points = [(kept / len(scored), count / kept) for kept, count in enumerate(right, 1)]
    marks = []
    for percentage in CERTAIN_PERCENTAGES:
        index = math.ceil(len(scored) * percentage / 100) - 1
        x, y = map(float, _as_svg([points[index]]).split(","))
        threshold = scored[index]["probability"]
        marks.append({"x": x, "y": y, "kept": percentage, "right": points[index][1], "threshold": threshold})
    return _SIZE | {"points": _as_svg(_averaged(points)), "marks": marks}


def _as_svg(points: Iterable[tuple[float, float]]) -> str:
    """Return the points of a polyline. Both coordinates come from 0 to 1, with the origin at the bottom."""
    return " ".join(f"{_SIZE['width'] * x:.1f},{_SIZE['height'] * (1 - y):.1f}" for x, y in points)


def _averaged(points: Sequence[Sequence[float]]) -> list[tuple[float, float]]:
    size = math.ceil(len(points) / _CURVE_POINTS)
    groups = [points[start : start + size] for start in range(0, len(points), size)]
    return [(group[-1][0], fmean(y for _, y in group)) for group in groups]
