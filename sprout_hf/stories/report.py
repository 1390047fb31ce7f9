"""An evaluation as a table, a JSON file and one self-contained HTML page."""

from collections.abc import Sequence
from itertools import groupby
from pathlib import Path
from statistics import fmean

from jinja2 import Environment

from sprout_hf.outputs import Inputs, require_replaceable_file
from sprout_hf.storage import Json, read_json, write_json, write_text
from sprout_hf.stories.format import word_pattern

_ROWS = {
    "all_words": ("all words", "{:.0%}"),
    "share_of_words": ("share of words", "{:.0%}"),
    "sentence": ("exact sentence", "{:.0%}"),
    "ended": ("ended", "{:.1%}"),
    "reward": ("reward", "{:.2f}"),
    "length": ("length in words", "{:.0f}"),
    "repeated_4grams": ("repeated 4-grams", "{:.1%}"),
    "overuse": ("overuse", "{:.1f}"),
    "variety": ("variety", "{:.0%}"),
    "judge_loss": ("judge's loss", "{:.2f}"),
    "instruction_loss": ("instruction loss", "{:.4f}"),
    "base_loss": ("base loss", "{:.4f}"),
    "bits_per_byte": ("bits per byte", "{:.4f}"),
    "base_loss_change": ("change in base loss", "{:+.1%}"),
}
_CURVE_POINTS = 200
_WIDTH, _HEIGHT = 300, 130


def comparison(report: Json) -> list[list[str]]:
    """A row for each score that was measured and a column for each model, with 95% intervals in brackets."""
    rows = [["", *(model["name"] for model in report["models"])]]
    for key, (label, form) in _ROWS.items():
        cells = [_cell(model["scores"].get(key), form) for model in report["models"]]
        if set(cells) != {"-"}:
            rows.append([label, *cells])
    return rows


def _cell(score: Json | float | None, form: str) -> str:
    if not isinstance(score, dict):
        return "-" if score is None else form.format(score)
    low, high = (form.format(score[end]).removesuffix("%") for end in ("low", "high"))
    return f"{form.format(score['value'])} [{low}, {high}]"


def require_report_place(path: Path, inputs: Inputs) -> None:
    """An earlier report may be replaced."""
    inputs = list(inputs)
    require_replaceable_file(path, lambda own: {"format_version", "data_sha256"} <= read_json(own).keys(), inputs)
    require_replaceable_file(
        path.with_suffix(".html"), lambda own: b"<title>Sprout evaluation</title>" in own.read_bytes()[:1000], inputs
    )


def write_report(report: Json, path: Path) -> Path:
    """Write the JSON to `path` and the page beside it, and return the page's path."""
    require_report_place(path, inputs=())
    write_json(path, report)
    # Autoescaping is what keeps stories and prompts text.
    template = Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True).from_string(
        Path(__file__).with_name("report.html.jinja").read_text("utf-8")
    )
    by_prompt: dict[str, dict[int, Json]] = {}
    for column, model in enumerate(report["models"]):
        for sample in model["samples"]:
            text = "\n\n".join(turn["content"] for turn in sample["prompt"])
            while column in by_prompt.get(text, {}):  # the same prompt again
                text += "\n"
            by_prompt.setdefault(text, {})[column] = sample
    page = path.with_suffix(".html")
    helpers = {"highlight": _highlight, "chart": _chart}
    write_text(page, template.render(report, table=comparison(report), by_prompt=by_prompt, **helpers))
    return page


def _highlight(sample: Json) -> list[tuple[str, str]]:
    """The story in pieces, each with its class: a requested word, the requested sentence, or none."""
    story, sentence = sample["story"], sample["sentence"]
    kinds = [""] * len(story)
    if sentence and (start := story.find(sentence)) >= 0:
        kinds[start : start + len(sentence)] = ["sentence"] * len(sentence)
    for found in (found for word in sample["words"] for found in word_pattern(word).finditer(story)):
        kinds[found.start() : found.end()] = ["word"] * len(found[0])
    runs = groupby(zip(kinds, story, strict=True), key=lambda pair: pair[0])
    return [(kind, "".join(char for _, char in run)) for kind, run in runs]


def _chart(curves: dict[str, list[list[float]]]) -> Json:
    thinned = {name: _averaged(points) for name, points in curves.items() if points}
    steps, losses = zip(*(point for points in thinned.values() for point in points), strict=True)
    last, low, high = max(*steps, 1), min(losses), max(losses)
    lines = {
        name: " ".join(f"{_WIDTH * x / last:.1f},{_HEIGHT * (high - y) / (high - low or 1):.1f}" for x, y in points)
        for name, points in thinned.items()
    }
    return {"lines": lines, "last": round(last), "low": low, "high": high, "width": _WIDTH, "height": _HEIGHT}


def _averaged(points: Sequence[Sequence[float]]) -> list[tuple[float, float]]:
    size = -(-len(points) // _CURVE_POINTS)
    groups = [points[start : start + size] for start in range(0, len(points), size)]
    return [(group[-1][0], fmean(y for _, y in group)) for group in groups]
