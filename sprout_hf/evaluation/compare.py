"""`sprout evaluate` and `sprout_hf.evaluate`: choose the suite for the data, and run the models on it."""

import logging
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from sprout_hf.api.frames import Data, as_data
from sprout_hf.api.keywords import build_settings
from sprout_hf.api.messages import python_call
from sprout_hf.engine.sampler import Sampling
from sprout_hf.errors import SproutError, as_sprout_error
from sprout_hf.loading.models import DeviceOptions
from sprout_hf.loading.names import RUN_FILE, TASK_FILE, load_record
from sprout_hf.storage import write_text
from sprout_hf.stories.evaluation import STORY_FLAGS, EvaluationOptions, StorySuite
from sprout_hf.tasks.definition.files import load_task
from sprout_hf.tasks.definition.task import Task
from sprout_hf.tasks.evaluation.report import require_writable_page, require_writable_report
from sprout_hf.tasks.evaluation.result import Evaluation
from sprout_hf.tasks.evaluation.suite import Suite
from sprout_hf.tasks.evaluation.wrong_rows import write_wrong_rows
from sprout_hf.tasks.inference.served import BASE_URL_HELP, REASONING_EFFORT_HELP
from sprout_hf.tasks.inference.tables import SUFFIXES
from sprout_hf.tasks.runs.trained_rows import VALIDATION_FILE
from sprout_hf.utils.options import option
from sprout_hf.utils.outputs import require_replaceable_file

logger = logging.getLogger(__name__)

_DEFAULT_PAGE = "evaluation.html"  # not report.html, which may belong to a report that the user has asked for


@dataclass
class ReportOptions:
    out: str | None = option(
        None, "The report, as FILE.json, with an HTML page beside it. By default only a page, in the last run's folder."
    )
    wrong_rows: str | None = option(None, "A new spreadsheet of the last model's wrong rows, to correct and train on.")
    base_url: str | None = option(None, BASE_URL_HELP.format("the last MODEL") + " The others use float32.")
    reasoning_effort: str | None = option(None, REASONING_EFFORT_HELP)


SETTINGS = (EvaluationOptions, ReportOptions, Sampling, DeviceOptions)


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
        options, outputs, sampling, device_options = build_settings("evaluate", SETTINGS, given)
        return compare(list(map(str, models)), options, outputs, sampling, device_options, given)


def compare(
    models: Sequence[str],
    options: EvaluationOptions,
    outputs: ReportOptions,
    sampling: Sampling,
    device_options: DeviceOptions,
    given: Collection[str],
    config: str | None = None,
) -> Evaluation:
    """Evaluate `models` and write what was asked for.

    Args:
        given: The names of the settings that the user gave.
        config: The file that the settings came from, which the report must not replace.
    """
    out = Path(outputs.out).expanduser() if outputs.out else None
    sheet = Path(outputs.wrong_rows).expanduser() if outputs.wrong_rows else None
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
    tasks = [task for task in map(load_task, local) if task != Task()]
    task = tasks[-1] if tasks else Task()
    options.take_columns(task)
    if options.is_for_stories():
        suite: Suite = StorySuite(options, sampling, device_options, task)
    else:
        unused = set(STORY_FLAGS).intersection(given)
        if unused:
            raise SproutError(f"--{min(unused)} is for stories, and these prompts do not ask for any; leave it out")
        suite = Suite(options, sampling.greedy_by_default(given), device_options, task)
    if sheet and (isinstance(suite, StorySuite) or not suite.answers):
        raise SproutError("--wrong_rows needs reference answers, which stories and bare prompts do not have")
    if options.skip_trained:
        suite.leave_out_trained(local)

    served = []
    if outputs.base_url:
        served.append(
            suite.evaluate_served(models[-1], outputs.base_url, outputs.reasoning_effort, local[-1] if local else None)
        )
    # A server gets no grammar but a stated schema, so a local model beside it decodes in the same way.
    constrain = not served or bool(options.schema)
    if local and not constrain and task.constrained:
        logger.info("No answer is constrained, so that the local and the served model can be compared.")
    report = suite.report([*(suite.evaluate(model, constrain=constrain) for model in local), *served])
    if out:
        logger.info("Wrote %s and %s", out, suite.layout.write(report, out))
    if sheet:
        write_wrong_rows(sheet, suite, report["models"][-1]["samples"], models[-1])
    return Evaluation(report, suite.layout)


def write_default_page(evaluation: Evaluation, models: Sequence[str]) -> Path | None:
    """Write the report's page into the folder of the last of the `models` that is a run, and return its path."""
    folders = (Path(model).expanduser() for model in models)
    runs = [folder for folder in folders if (folder / RUN_FILE).is_file()]
    if not runs:
        return None
    page = runs[-1] / _DEFAULT_PAGE
    try:
        require_writable_page(page)
        with as_sprout_error(f"cannot write {page}"):
            write_text(page, evaluation.layout.render(evaluation.report))
    except SproutError as error:
        logger.warning("Note: %s; pass --out to get the report elsewhere.", error)
        return None
    return page


def _held_out_file(models: Sequence[str]) -> str | None:
    """Return the held-out rows of the last model that was trained on a user's data. Story models need none."""
    trained = [model for model in models if load_record(model, TASK_FILE) or load_record(model, RUN_FILE).get("task")]
    trained = [model for model in trained if not load_task(model).request]
    files = [Path(model).expanduser() / VALIDATION_FILE for model in reversed(trained)]
    if trained and not any(file.is_file() for file in files):
        raise SproutError(f"{trained[-1]} has no held-out rows in its folder; name the data to score with --prompts")
    return next((str(file) for file in files if file.is_file()), None)
