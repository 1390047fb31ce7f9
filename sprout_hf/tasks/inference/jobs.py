"""The settings that `sprout_hf.predict` and `sprout predict` share, and the job that they describe."""

import difflib
import logging
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field

from sprout_hf.data.settings import FileOptions
from sprout_hf.engine.sampler import Sampling
from sprout_hf.errors import SproutError
from sprout_hf.loading.models import DeviceOptions
from sprout_hf.tasks.definition.files import load_task
from sprout_hf.tasks.definition.stated import StatedTask, TaskDataOptions, TaskOptions
from sprout_hf.tasks.definition.task import Task
from sprout_hf.tasks.inference.examples import DEFAULT_EXAMPLES, read_examples
from sprout_hf.tasks.inference.models import AnswerOptions, LocalModel
from sprout_hf.tasks.inference.requests import Requests
from sprout_hf.tasks.inference.served import BASE_URL_HELP, REASONING_EFFORT_HELP, ServedModel
from sprout_hf.tokenization.rows import Message
from sprout_hf.utils.in_memory import NameOrData
from sprout_hf.utils.options import option, values_of

logger = logging.getLogger(__name__)

_SAMPLING_FLAGS = ("temperature", "top_k", "top_p", "repetition_penalty", "max_new_tokens", "seed")


@dataclass(kw_only=True)
class PredictOptions(AnswerOptions):
    columns: str | None = option(None, "Which columns to read, as in prompt=question. By default as in training.")
    choices: list[str] | None = field(
        default=None, metadata={"help": "Answer with one of these, and its probability.", "metavar": "A,B,C"}
    )
    prediction_column: str = option("prediction", "The new column's name.")
    seed: int = option(0, "The seed, if you sample.")
    base_url: str | None = option(None, BASE_URL_HELP.format("the model"))
    reasoning_effort: str | None = option(None, REASONING_EFFORT_HELP)
    examples: NameOrData | None = option(None, "Labelled rows for the prompt. They give the labels or the schema.")
    max_examples: int | None = option(
        None, f"How many examples go into the prompt. By default {DEFAULT_EXAMPLES}, or one for each label."
    )

    def __post_init__(self) -> None:
        words = [self.choices] if isinstance(self.choices, str) else list(map(str, self.choices or ()))
        if len(words) == 1:
            words = words[0].split(",")
        choices = [word.strip() for word in words]
        self.choices = choices
        if choices and (len(choices) < 2 or len(set(choices)) < len(choices) or not all(choices)):
            raise SproutError("--choices takes two or more different labels, as in a,b,c")
        if self.reasoning_effort is not None and not self.base_url:
            raise SproutError("--reasoning_effort is for a model on a server, and needs --base_url")
        if not self.prediction_column.strip():
            raise SproutError("--prediction_column needs a name")
        if self.max_examples is not None and (self.max_examples < 1 or not self.examples):
            raise SproutError("--max_examples must be at least 1, and needs --examples")


SETTINGS = (FileOptions, PredictOptions, Sampling, DeviceOptions)


class PredictionJob:
    """A model's name, the rows that it is to answer, and how. Building one checks all of that, and loads no model.

    Args:
        given: The names of the settings that the user gave.
        data_options, asks_for_a_story: How `--examples` are read, and which of them count as stories.
    """

    def __init__(
        self,
        model: str,
        data: NameOrData,
        file_options: FileOptions,
        options: PredictOptions,
        sampling: Sampling,
        device_options: DeviceOptions,
        given: Collection[str],
        data_options: type[TaskDataOptions] = TaskDataOptions,
        asks_for_a_story: Callable[[str], bool] | None = None,
    ) -> None:
        self.options, self.device_options = options, device_options
        self.model, self.sampling = model, sampling.greedy_by_default(given)
        self.choices, self.column = options.choices or [], options.prediction_column
        unused = {*_SAMPLING_FLAGS, "schema", "constrain", "base_url"}.intersection(given)
        if self.choices and unused:
            raise SproutError(f"--choices takes the likeliest label, so it has no use for --{min(unused)}")
        unused = {"device", "dtype"}.intersection(given)
        if options.base_url and unused:
            raise SproutError(f"the server runs the model, so --{min(unused)} has no use; leave it out")

        stated = StatedTask(options)
        self.examples: list[Message] = []
        self.task = stated.override(Task() if options.base_url or not model else load_task(model))
        if options.examples:
            stating = values_of(options, TaskOptions)
            reading = data_options(columns=options.columns, validation_fraction=0, **vars(file_options), **stating)
            reading.from_other_file = True
            constrain = options.constrain if "constrain" in given else bool(self.choices) or None
            examples = read_examples(
                options.examples, reading, self.task, options.max_examples, constrain, asks_for_a_story
            )
            self.task, self.examples = examples.task, examples.turns
            logger.info("%s", examples.summary)
        _require_trained(self.choices, self.task.labels if self.task.kind == "labels" else [], self.task.constrained)
        self.requests = Requests(data, options.columns, file_options, self.task, stated)

    def load(self) -> LocalModel | ServedModel:
        options = self.options
        if options.base_url:
            return ServedModel(self.model, options.base_url, self.task, options.constrain, options.reasoning_effort)
        return LocalModel.load(self.model, self.device_options, self.task, options.constrain)


def _require_trained(choices: Sequence[str], labels: Sequence[str], complete: bool) -> None:
    """Refuse a choice that is no trained label, since another spelling has other tokens and a meaningless probability.

    Where the run's list of `labels` is not `complete`, only a near miss is refused.
    """
    by_lower_case = {label.casefold(): label for label in labels}
    for choice in choices:
        if choice in labels:
            continue
        nearest = difflib.get_close_matches(choice.casefold(), by_lower_case, 1, 0 if complete else 0.9)
        if nearest:
            raise SproutError(
                f"the model was not trained on {choice!r}; its nearest label is {by_lower_case[nearest[0]]!r}"
            )
        if choice.endswith(","):
            raise SproutError(f"the choice {choice!r} ends in a comma; write --choices a,b,c without spaces")
