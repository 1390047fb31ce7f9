"""An evaluation as a table, a JSON file and one self-contained HTML page."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean

from jinja2 import Environment, FileSystemLoader

from sprout_hf.outputs import Inputs, require_replaceable_file
from sprout_hf.storage import Json, read_json, write_json, write_text

Rows = Mapping[str, tuple[str, str]]  # by a score's name: its label and its format

_SHARE = "{:.0%}"
_ANSWERS: Rows = {
    "reward": ("reward", "{:.2f}"),
    "rewards/": ("  ", "{:.2f}"),
    "chosen_wins_per_token": ("chosen answer wins per token", _SHARE),
    "chosen_wins": ("the same, in total", _SHARE),
    "exact_match": ("exact match", _SHARE),
    "token_f1": ("token F1", _SHARE),
    "accuracy": ("accuracy", _SHARE),
    "macro_f1": ("macro F1", _SHARE),
    "majority_baseline": ("always the commonest label", _SHARE),
    "json_parses": ("JSON parses", _SHARE),
    "json_equal": ("JSON equal", _SHARE),
    "key_accuracy/": ("  key ", _SHARE),
    "ended": ("ended", _SHARE),
}
_LOSSES: Rows = {
    "judge_loss": ("judge's loss", "{:.2f}"),
    "instruction_loss": ("instruction loss", "{:.4f}"),
    "base_loss": ("base loss", "{:.4f}"),
    "bits_per_byte": ("bits per byte", "{:.4f}"),
    "base_loss_change": ("change in base loss", "{:+.1%}"),
}
_CURVE_POINTS = 200
_WIDTH, _HEIGHT = 300, 130


@dataclass(frozen=True)
class Layout:
    """A task may have its own rows, and a template that extends this one."""

    rows: Rows = field(default_factory=dict)
    template: str = "evaluation/report.html.jinja"
    helpers: Mapping[str, Callable] = field(default_factory=dict)

    def comparison(self, report: Json) -> list[list[str]]:
        """A row for each score that was measured and a column for each model, with 95% intervals in brackets."""
        table = [["", *(model["name"] for model in report["models"])]]
        for key, (label, form) in self._rows(report).items():
            cells = [_cell(model["scores"].get(key), form) for model in report["models"]]
            if set(cells) != {"-"}:
                table.append([label, *cells])
        return table

    def verdicts(self, report: Json) -> list[str]:
        """A sentence for each model after the first."""
        (first, *others), key, sentences = report["models"], report.get("main_score", ""), []
        for model in others:
            if found := model.get("differences", {}).get(key):
                label, form = self._rows(report)[key]
                scale, digits, unit = (100, 0, " points") if "%" in form else (1, 2, "")
                size = f"{abs(found['value']) * scale:.{digits}f}{unit}"
                side = f"{size} {'above' if found['value'] > 0 else 'below'}" if found["value"] else "level with"
                interval = " to ".join(f"{found[end] * scale:+.{digits}f}" for end in ("low", "high"))
                verdict = "is more than noise" if found["low"] > 0 or found["high"] < 0 else "could be noise"
                sentences.append(f"On {label}, {model['name']} is {side} {first['name']} ({interval}): that {verdict}.")
        return sentences

    def write(self, report: Json, path: Path) -> Path:
        """Write the JSON to `path` and the page beside it, and return the page's path."""
        require_report_place(path, inputs=())
        write_json(path, report)
        # Autoescaping is what keeps prompts and answers text.
        loader = FileSystemLoader(Path(__file__).parents[1])
        template = Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True).get_template(
            self.template
        )
        parts = {"table": self.comparison(report), "verdicts": self.verdicts(report), "rows": _by_row(report)}
        helpers = {"chart": _chart, "confusion_table": confusion_table, "wrong_first": _wrong_first, **self.helpers}
        write_text(page := path.with_suffix(".html"), template.render(report, **parts, **helpers))
        return page

    def _rows(self, report: Json) -> Rows:
        names = dict.fromkeys(name for model in report["models"] for name in model["scores"])
        rows: dict[str, tuple[str, str]] = {}
        for key, (label, form) in _ANSWERS.items():
            family = [name for name in names if name.startswith(key)] if key.endswith("/") else [key]
            rows |= {name: (label + name.removeprefix(key), form) for name in family}
        rows = {key: own for key, own in rows.items() if key not in self.rows} | dict(self.rows)
        return rows | {name: (name, "{:.4g}") for name in names if "/" in name and name not in rows} | dict(_LOSSES)


def confusion_table(confusion: Json) -> list[list[str]]:
    """A row for each true label, and a column for each that was predicted."""
    used = [name for name in next(iter(confusion.values())) if any(row[name] for row in confusion.values())]
    rows = ([label, *(str(row[name] or ".") for name in used)] for label, row in confusion.items())
    return [["true \\ predicted", *used], *rows]


def require_report_place(path: Path, inputs: Inputs) -> None:
    """An earlier report may be replaced."""
    inputs = list(inputs)
    require_replaceable_file(path, lambda own: {"format_version", "data_sha256"} <= read_json(own).keys(), inputs)
    require_replaceable_file(
        path.with_suffix(".html"), lambda own: b"<title>Sprout evaluation</title>" in own.read_bytes()[:1000], inputs
    )


def _cell(score: Json | float | None, form: str) -> str:
    if not isinstance(score, dict):
        return "-" if score is None else form.format(score)
    low, high = (form.format(score[end]).removesuffix("%") for end in ("low", "high"))
    return f"{form.format(score['value'])} [{low}, {high}]"


def _by_row(report: Json) -> list[dict[int, Json]]:
    """For each prompt, the sample of each model's column."""
    rows: dict[int, dict[int, Json]] = {}
    for column, model in enumerate(report["models"]):
        for place, sample in enumerate(model["samples"]):
            rows.setdefault(sample.get("row", place), {})[column] = sample
    return [rows[number] for number in sorted(rows)]


def _wrong_first(rows: list[dict[int, Json]], main_score: str) -> list[dict[int, Json]]:
    """By the last model, which is usually the new one, and then by the others."""
    return sorted(rows, key=lambda row: [own["score"].get(main_score, 1) for own in reversed(row.values())])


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
