"""Load the models and the rows of a playground, and build its page."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from sprout_hf.engine.sampler import Sampling
from sprout_hf.loading.models import DeviceOptions
from sprout_hf.tasks.definition.files import load_task
from sprout_hf.tasks.definition.stated import StatedTask, TaskDataOptions
from sprout_hf.tasks.inference.chat import chat_sampling
from sprout_hf.tasks.inference.models import AnswerOptions, LocalModel
from sprout_hf.tasks.pages.conversation import Contender
from sprout_hf.tasks.pages.files import Corrections, Votes
from sprout_hf.tasks.pages.forms import PromptForm
from sprout_hf.tasks.pages.page import Page
from sprout_hf.tasks.pages.ranking import rank_rows, read_review_rows


@dataclass(frozen=True)
class ReviewedFile:
    """A file whose rows are to be reviewed, and how to read it."""

    name: str
    options: TaskDataOptions


def load_playground(
    models: Sequence[str],
    options: AnswerOptions,
    sampling: Sampling,
    device_options: DeviceOptions,
    given: Collection[str],
    *,
    votes: Votes,
    corrections: Corrections,
    reviewed: ReviewedFile | None = None,
    form: PromptForm | None = None,
) -> Page:
    """Return a page that is ready to serve. `given` has the names of the settings that the user gave."""
    stated = StatedTask(replace(options, system=None))  # the page holds the system message, so that a vote has it
    tasks = {name: stated.override(load_task(name)) for name in models}
    prompts = []
    if reviewed:  # a bad file is refused before any model is loaded
        prompts = read_review_rows(reviewed.name, reviewed.options, tasks[models[0]])

    contenders = []
    for name, task in tasks.items():
        model = LocalModel.load(name, device_options, task, options.constrain)
        contenders.append(Contender(name, model, chat_sampling(task, sampling, given)))

    rows = []
    if prompts:
        first = contenders[0]
        rows = rank_rows(prompts, first.name, first.model, sampling.greedy_by_default(given), corrections.path)
    return Page(contenders, votes, corrections, options.system or "", rows, form)
