"""Show an evaluation's report as a table, as sentences, and as an HTML page."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from jinja2 import Environment, FileSystemLoader

from sprout_hf.storage import Json, read_json, write_json, write_text
from sprout_hf.tasks.evaluation.curves import chart
from sprout_hf.tasks.scoring.answers import CERTAIN_PERCENTAGES, SCORE_NAMES
from sprout_hf.tasks.scoring.intervals import FEWEST_ROWS, Estimate, format_estimate
from sprout_hf.tasks.scoring.verdicts import verdict
from sprout_hf.utils.display import counted
from sprout_hf.utils.outputs import Inputs, require_replaceable_file

ScoreFormats = Mapping[
    str, tuple[str, str]
]  # a score's name -> its label and format; a name that ends in / is a prefix

_SHARE = "{:.0%}"
_ANSWERS: ScoreFormats = {
    "reward": ("reward", "{:.2f}"),
    "rewards/": ("  ", "{:.2f}"),
    "chosen_wins_per_token": ("chosen answer wins per token", _SHARE),
    "chosen_wins": ("the same, in total", _SHARE),
    **{name: (label, _SHARE) for name, label in SCORE_NAMES.items()},
    **{
        name: row
        for share in CERTAIN_PERCENTAGES
        for name, row in (
            (f"most_certain_{share}", (f"right in the most certain {share}%", _SHARE)),
            (f"threshold_{share}", ("  lowest probability there", "{:.4g}")),
        )
    },
    "ended": ("ended", _SHARE),
}
_LOSSES: ScoreFormats = {
    "judge_loss": ("judge's loss", "{:.2f}"),
    "instruction_loss": ("instruction loss", "{:.4f}"),
    "base_loss": ("base loss", "{:.4f}"),
    "bits_per_byte": ("bits per byte", "{:.4f}"),
    "base_loss_change": ("change in base loss", "{:+.1%}"),
}
_TABULATED_LABELS = 12

_TEMPLATE = Path(__file__).with_name("report.html.jinja")


@dataclass(frozen=True)
class ReportLayout:
    """How a report is shown. A task may add table rows, and a template that extends the default one."""

    rows: ScoreFormats = field(default_factory=dict)
    template: Path = _TEMPLATE
    helpers: Mapping[str, Callable] = field(default_factory=dict)

    def comparison(self, report: Json) -> list[list[str]]:
        """Return a row for each measured score and a column for each model and baseline, with 95% intervals."""
        columns = [*report["models"], *report.get("baselines", ())]
        table = [["", *(column["name"] for column in columns)]]
        for key, (label, form) in self._rows(report).items():
            cells = [_cell(column["scores"].get(key), form) for column in columns]
            if set(cells) != {"-"}:
                table.append([label, *cells])
        return table

    def verdicts(self, report: Json) -> list[str]:
        """Say whether each model differs from the first by more than noise, and the best from the best baseline."""
        first, *others = report["models"]
        key = report.get("main_score", "")
        sentences = []
        for model in others:
            change = model.get("differences", {}).get(key)
            if change:
                label, form = self._rows(report)[key]
                sentences.append(_describe_change(model["name"], first["name"], change, label, "%" in form))
        differing = others[-1].get("differing_rows") if others else None
        if differing:
            names = " and ".join(model["name"] for model in report["models"][-2:])
            sentences.append(f"{names} answer differently on {len(differing['rows'])} of {differing['of']} rows.")
        best = report["models"][report["best_model"]]
        if len(others) > 1 and best["scores"].get(key):
            sentences.append(f"The best of these models on {self._rows(report)[key][0]} is {best['name']}.")
        if report["baselines"]:
            rows = counted(best["scores"][key]["n"], "row")
            sentences.append(f"{best['name']} gets {best['wholly_right']:,} of {rows} wholly right.")
            sentences.append(verdict(best["name"], key, report["baselines"]))
        if report["near_copies"]:
            count = counted(report["near_copies"], "row")
            sentences.append(f"The training data has a near copy of {count}, so new rows may score lower.")
        if report["model_labelled"]:
            sentences.append("A model labelled these rows, so the scores measure agreement with it.")
        return sentences

    def write(self, report: Json, path: Path) -> Path:
        """Write the JSON to `path` and the page beside it, and return the page's path."""
        require_writable_report(path, inputs=())
        write_json(path, report)
        page = path.with_suffix(".html")
        write_text(page, self.render(report))
        return page

    def render(self, report: Json) -> str:
        loader = FileSystemLoader([self.template.parent, _TEMPLATE.parent])
        # Autoescaping keeps prompts and answers from being read as HTML.
        environment = Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
        content = {"table": self.comparison(report), "verdicts": self.verdicts(report), "rows": _by_row(report)}
        helpers = {"chart": chart, "confusion_table": confusion_table, "wrong_first": _wrong_first, **self.helpers}
        helpers["commonest_confusions"] = commonest_confusions
        return environment.get_template(self.template.name).render(report, **content, **helpers)

    def _rows(self, report: Json) -> ScoreFormats:
        names = dict.fromkeys(name for model in report["models"] for name in model["scores"])
        rows: dict[str, tuple[str, str]] = {}
        for key, (label, form) in _ANSWERS.items():
            family = [name for name in names if name.startswith(key)] if key.endswith("/") else [key]
            rows |= {name: (label + name.removeprefix(key), form) for name in family}
        rows = {key: row for key, row in rows.items() if key not in self.rows} | dict(self.rows)
        return rows | {name: (name, "{:.4g}") for name in names if "/" in name and name not in rows} | dict(_LOSSES)


def _describe_change(name: str, first_name: str, change: Estimate, label: str, is_share: bool) -> str:
    """Say how far a model's score lies from the first model's, and whether that is more than noise."""
    if is_share:
        size = counted(round(abs(change["value"]) * 100), "point")
        interval = f"{change['low'] * 100:+.0f} to {change['high'] * 100:+.0f}"
    else:
        size = f"{abs(change['value']):.2f}"
        interval = f"{change['low']:+.2f} to {change['high']:+.2f}"
    side = "level with"
    if change["value"]:
        side = f"{size} above" if change["value"] > 0 else f"{size} below"
    is_clear = change["n"] >= FEWEST_ROWS and (change["low"] > 0 or change["high"] < 0)
    noise = "is more than noise" if is_clear else "could be noise"
    return f"On {label}, {name} is {side} {first_name} ({interval}): that {noise}."


def confusion_table(confusion: Json) -> list[list[str]]:
    """Return a row for each true label, and a column for each label that was predicted, if the labels are few."""
    if not 0 < len(confusion) <= _TABULATED_LABELS:
        return []
    used = [name for name in next(iter(confusion.values())) if any(row[name] for row in confusion.values())]
    rows = ([label, *(str(row[name] or ".") for name in used)] for label, row in confusion.items())
    return [["true \\ predicted", *used], *rows]


def commonest_confusions(confusion: Json, most: int = 20) -> list[list[str]]:
    """Return a table of the labels that were most often taken for another, or nothing if none was."""
    cells = ((true, predicted, count) for true, row in confusion.items() for predicted, count in row.items())
    wrong = sorted((cell for cell in cells if cell[2] and cell[0] != cell[1]), key=lambda cell: -cell[2])[:most]
    if not wrong:
        return []
    return [["true", "predicted", "rows"], *([true, predicted, str(count)] for true, predicted, count in wrong)]


def require_writable_report(path: Path, inputs: Inputs) -> None:
    """Raise unless the report and its page can be written. They may replace only those of an earlier report."""
    inputs = list(inputs)
    require_replaceable_file(path, lambda file: {"format_version", "data_sha256"} <= read_json(file).keys(), inputs)
    require_replaceable_file(
        path.with_suffix(".html"), lambda file: b"<title>Sprout evaluation</title>" in file.read_bytes()[:1000], inputs
    )


def _cell(score: Estimate | float | None, form: str) -> str:
    if not isinstance(score, dict):
        return "-" if score is None else form.format(score)
    return format_estimate(score, form)


def _by_row(report: Json) -> list[dict[int, Json]]:
    """Return the samples for each prompt, keyed by the column of their model."""
    rows: dict[int, dict[int, Json]] = {}
    for column, model in enumerate(report["models"]):
        for place, sample in enumerate(model["samples"]):
            rows.setdefault(sample.get("row", place), {})[column] = sample
    return [rows[number] for number in sorted(rows)]


def _wrong_first(rows: list[dict[int, Json]], main_score: str) -> list[dict[int, Json]]:
    """Sort the rows by the score of the last model, which is usually the new one, and then by the others'."""
    return sorted(rows, key=lambda row: [sample["score"].get(main_score, 1) for sample in reversed(row.values())])
