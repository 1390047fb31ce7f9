"""Show an evaluation's report as a table, as sentences, and as an HTML page."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from jinja2 import Environment, FileSystemLoader

from sprout_hf.data.records import as_text
from sprout_hf.storage import Json, read_json, write_json, write_text
from sprout_hf.tasks.evaluation.curves import certainty_chart, loss_chart
from sprout_hf.tasks.evaluation.groups import group_table
from sprout_hf.tasks.evaluation.sentences import summary
from sprout_hf.tasks.evaluation.terms import BASELINES, meaning_of
from sprout_hf.tasks.scoring.answers import CERTAIN_PERCENTAGES, SCORE_NAMES
from sprout_hf.tasks.scoring.intervals import Estimate, format_estimate
from sprout_hf.tasks.scoring.pooling import MEASURES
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

    def meanings(self, report: Json) -> list[str]:
        """Return what each score of `comparison` means, in the order of its rows."""
        columns = [*report["models"], *report.get("baselines", ())]
        measured = [key for key in self._rows(report) if any(own["scores"].get(key) is not None for own in columns)]
        return list(map(meaning_of, measured))

    def verdicts(self, report: Json) -> list[str]:
        return summary(report, self._rows(report))

    def ranking(self, report: Json) -> list[list[str]]:
        """Return a table of the models, best first, with the settings in which their runs differ. One has none."""
        models, key = report["models"], report["main_score"]
        if len(models) < 2 or key not in self._rows(report):
            return []
        label, form = self._rows(report)[key]
        names = list(dict.fromkeys(name for model in models for name in model.get("differing_settings", ())))
        if len(models) == 2 and not names:
            return []
        table = [["", label, *names]]
        for place, model in enumerate((models[index] for index in report["ranking"]), 1):
            settings = (_setting(model["differing_settings"].get(name, "-")) for name in names)
            table.append([f"{place}. {model['name']}", _cell(model["scores"].get(key), form), *settings])
        return table

    def groups(self, report: Json) -> list[list[str]]:
        return group_table(report, *self._rows(report).get(report["main_score"], ("score", _SHARE)))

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
        best = report["models"][report["best_model"]]
        has_threshold = f"threshold_{CERTAIN_PERCENTAGES[0]}" in best["scores"]
        content = {
            "best": best,
            "verdicts": self.verdicts(report),
            "table": self.comparison(report),
            "meanings": self.meanings(report),
            "baseline_meanings": BASELINES,
            "ranked": self.ranking(report),
            "groups": self.groups(report),
            "tag_table": tag_table(report),
            "losses": loss_chart(report["models"]),
            "certainty": certainty_chart(best["samples"]) if has_threshold else None,
            "rows": _by_row(report),
        }
        helpers = {"confusion_table": confusion_table, "commonest_confusions": commonest_confusions}
        template = environment.get_template(self.template.name)
        return template.render(report, **content, **helpers, wrong_first=_wrong_first, **self.helpers)

    def _rows(self, report: Json) -> ScoreFormats:
        names = dict.fromkeys(name for model in report["models"] for name in model["scores"])
        rows: dict[str, tuple[str, str]] = {}
        for key, (label, form) in _ANSWERS.items():
            family = [name for name in names if name.startswith(key)] if key.endswith("/") else [key]
            rows |= {name: (label + name.removeprefix(key), form) for name in family}
        rows = {key: row for key, row in rows.items() if key not in self.rows} | dict(self.rows)
        return rows | {name: (name, "{:.4g}") for name in names if "/" in name and name not in rows} | dict(_LOSSES)


def _setting(value: object) -> str:
    if isinstance(value, float):
        return f"{value:g}"
    return "not set" if value is None else as_text(value)


def tag_table(report: Json) -> list[list[str]]:
    """Return the best model's scores on each tag, beside the F1 of the classifier that is its baseline."""
    tags = report["models"][report["best_model"]].get("tags")
    if not tags:
        return []
    rivals = [own for own in report["baselines"] if own["name"] in ("TF-IDF classifier", "CRF")][:1]
    table = [["tag", "support", "precision", "recall", "F1", *("F1 of TF-IDF" for _ in rivals)]]
    for tag, scores in tags.items():
        shares = [scores[name] for name in MEASURES] + [own["tags"].get(tag, {"f1": 0})["f1"] for own in rivals]
        table.append([tag, f"{scores['support']:,}", *map(_SHARE.format, shares)])
    return table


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
    require_writable_page(path.with_suffix(".html"), inputs)


def require_writable_page(path: Path, inputs: Inputs = ()) -> None:
    require_replaceable_file(path, lambda file: b"<title>Sprout evaluation</title>" in file.read_bytes()[:1000], inputs)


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

    def standing(row: dict[int, Json]) -> list[tuple[bool, float]]:
        return [(own.get("is_right", False), own["score"].get(main_score, 1)) for own in reversed(row.values())]

    return sorted(rows, key=standing)
