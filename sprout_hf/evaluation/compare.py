"""`sprout evaluate` and `sprout_hf.evaluate`: choose the suite for the data, run the models, and hold the result."""

import html
import logging
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from sprout_hf.data.corrections import correction_row
from sprout_hf.data.task import Task
from sprout_hf.display import counted, format_table
from sprout_hf.engine.sampler import Sampling
from sprout_hf.errors import SproutError
from sprout_hf.evaluation.report import ReportLayout, commonest_confusions, confusion_table, require_writable_report
from sprout_hf.evaluation.stories import STORY_FLAGS, EvaluationOptions, StorySuite
from sprout_hf.evaluation.suite import Suite
from sprout_hf.inference.served import BASE_URL_HELP, REASONING_EFFORT_HELP
from sprout_hf.inference.tables import SUFFIXES, TableWriter
from sprout_hf.keywords import Data, as_data, build_settings, python_call
from sprout_hf.loading.models import DeviceOptions
from sprout_hf.loading.tasks import RUN_FILE, TASK_FILE, load_record, load_task
from sprout_hf.options import option
from sprout_hf.runs.held_out import VALIDATION_FILE
from sprout_hf.scoring.answers import is_right
from sprout_hf.storage import Json, require_replaceable_file, staged_file

logger = logging.getLogger(__name__)


@dataclass
class ReportOptions:
    out: str | None = option(None, "The report, as FILE.json, with an HTML page beside it.")
    wrong_rows: str | None = option(None, "A new spreadsheet of the last model's wrong rows, to correct and train on.")
    base_url: str | None = option(None, BASE_URL_HELP.format("the last MODEL") + " The others use float32.")
    reasoning_effort: str | None = option(None, REASONING_EFFORT_HELP)


SETTINGS = (EvaluationOptions, ReportOptions, Sampling, DeviceOptions)


@dataclass(frozen=True, repr=False, eq=False)
class Evaluation(Mapping[str, float]):
    """The last model's scores by name. `report` has all that the report's JSON has, such as intervals and answers."""

    report: Json
    layout: ReportLayout

    def __getitem__(self, name: str) -> float:
        score = self.report["models"][-1]["scores"][name]
        return score["value"] if isinstance(score, dict) else score

    def __iter__(self) -> Iterator[str]:
        return iter(self.report["models"][-1]["scores"])

    def __len__(self) -> int:
        return len(self.report["models"][-1]["scores"])

    def __repr__(self) -> str:
        best = self.report["models"][self.report["best_model"]]
        data = f"{counted(len(best['samples']), 'prompt')} of {self.report['settings']['prompts']}"
        parts = [format_table(self.layout.comparison(self.report)), f"On {data}. Brackets are 95% intervals."]
        if table := confusion_table(best.get("confusion", {})) or commonest_confusions(best.get("confusion", {}), 5):
            parts.append(f"The labels of {best['name']}:\n{format_table(table)}")
        return "\n\n".join([*parts, *self.layout.verdicts(self.report)])

    def _repr_html_(self) -> str:
        """Show the report's page in a frame, which keeps its style out of the notebook."""
        page = html.escape(self.layout.render(self.report))
        return f'<iframe sandbox title="Evaluation" width="100%" height="700" srcdoc="{page}"></iframe>'


def evaluate(
    model: str | Path | Sequence[str | Path], data: Data, *, progress: bool = True, **settings: object
) -> Evaluation:
    """Score a model on rows with answers, beside the baselines. In a notebook, the result shows as the report.

    Args:
        model: A folder, a Hub id or a name on the server at `base_url`, or a list of them to compare.
        data: A path, a Hub id, a list of rows, a DataFrame or a `Dataset`.
        progress: Show progress bars, and the messages of `sprout evaluate`.
        **settings: The flags of `sprout evaluate`, such as `columns`, `out` or `wrong_rows`.

    Example:
        >>> evaluate("runs/mine", "test.csv")["accuracy"]
    """
    with python_call(progress):
        models = list(model) if isinstance(model, list | tuple) else [model]
        if not models or not all(isinstance(model, str | Path) for model in models):
            raise SproutError("model must be a folder or a Hub id, or a list of them; save a model in memory first")
        given = {key: value for key, value in settings.items() if value is not None} | {"prompts": as_data(data)}
        return compare(list(map(str, models)), build_settings("evaluate", SETTINGS, given), given)


def compare(models: Sequence[str], settings: Sequence, given: Collection[str], config: str | None = None) -> Evaluation:
    """Evaluate `models` and write what was asked for. `settings` has an instance of each class in `SETTINGS`."""
    options, outputs, sampling, device_options = settings
    out, sheet = (Path(name).expanduser() if name else None for name in (outputs.out, outputs.wrong_rows))
    if outputs.reasoning_effort and not outputs.base_url:
        raise SproutError("--reasoning_effort is for a served model, so it needs --base_url")
    if out and out.suffix != ".json":
        raise SproutError("--out must end in .json")
    if sheet and sheet.suffix.lower() not in SUFFIXES:
        raise SproutError(f"--wrong_rows must end in {', '.join(SUFFIXES)}")
    local = models[:-1] if outputs.base_url else models
    if not options.prompts and not options.stories:
        options.prompts = _held_out_file(local)
    if out:
        inputs = [options.prompts, options.stories, options.tools, options.schema, options.baseline_data, config]
        require_writable_report(out, inputs)
    if sheet:
        require_replaceable_file(sheet, is_ours=lambda path: False, inputs=())  # it may hold someone's corrections
    if outputs.base_url and not device_options.dtype:  # local rounding must not look like a difference in the server
        device_options = replace(device_options, dtype="float32")
    # The last run's task also holds for the models that have none. Loading it first finds a mistyped name at once.
    task = next((task for task in reversed(list(map(load_task, local))) if task != Task()), Task())
    options.take_columns(task)
    if options.is_for_stories():
        suite: Suite = StorySuite(options, sampling, device_options, task)
    else:
        for flag in sorted(set(STORY_FLAGS).intersection(given)):
            raise SproutError(f"--{flag} is for stories, and these prompts do not ask for any; leave it out")
        suite = Suite(options, sampling.greedy_by_default(given), device_options, task)
    if sheet and (isinstance(suite, StorySuite) or not suite.answers):
        raise SproutError("--wrong_rows needs reference answers, which stories and bare prompts do not have")
    if options.skip_trained:
        suite.leave_out_trained(local)
    served = [suite.evaluate_served(models[-1], outputs.base_url, outputs.reasoning_effort)] if outputs.base_url else []
    # A server gets no grammar but a stated schema, so a local model beside it decodes in the same way.
    constrain = not served or bool(options.schema)
    if local and not constrain and task.constrained:
        logger.info("No answer is constrained, so that the local and the served model can be compared.")
    report = suite.report([*(suite.evaluate(model, constrain=constrain) for model in local), *served])
    if out:
        logger.info("Wrote %s and %s", out, suite.layout.write(report, out))
    if sheet:
        _write_wrong_rows(sheet, suite, report["models"][-1]["samples"], models[-1])
    return Evaluation(report, suite.layout)


def _held_out_file(models: Sequence[str]) -> str | None:
    """Return the held-out rows of the last model that was trained on a user's data. Story models need none."""
    trained = [model for model in models if load_record(model, TASK_FILE) or load_record(model, RUN_FILE).get("task")]
    trained = [model for model in trained if not load_task(model).request]
    files = [Path(model).expanduser() / VALIDATION_FILE for model in reversed(trained)]
    if trained and not any(file.is_file() for file in files):
        raise SproutError(f"{trained[-1]} has no held-out rows in its folder; name the data to score with --prompts")
    return next((str(file) for file in files if file.is_file()), None)


def _write_wrong_rows(path: Path, suite: Suite, samples: list[Json], model: str) -> None:
    """Write the rows that the model got wrong. The most certain come first, since those are often mislabelled."""
    wrong = [sample for sample in samples if sample["answer"] and not is_right(sample["score"], suite.kind)]
    rows = [
        correction_row(
            suite.prompts[sample["row"]].for_task(suite.task).row(),
            {"expected": sample["answer"], "predicted": sample["prediction"], "probability": sample["probability"]},
            None,
            model,
        )
        for sample in sorted(wrong, key=lambda sample: -(sample["probability"] or 0))
    ]
    writer = TableWriter(path.suffix.lower())
    writer.survey(rows)
    with staged_file(path) as staging:
        writer.write(staging, rows)
    logger.info(
        "Wrote %d wrong rows to %s. Fill in corrected_answer, and train on it beside your data.", len(rows), path
    )
