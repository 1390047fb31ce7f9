"""The settings of `sprout predict`, and the job that they describe."""

import difflib
import logging
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from sprout_hf.data.records import Message
from sprout_hf.data.settings import DataOptions, FileOptions, TaskOptions
from sprout_hf.data.task import StatedTask, Task
from sprout_hf.engine.sampler import Sampling
from sprout_hf.errors import SproutError
from sprout_hf.inference.examples import DEFAULT_EXAMPLES, read_examples
from sprout_hf.inference.models import AnswerOptions, LocalModel
from sprout_hf.inference.requests import Requests
from sprout_hf.inference.served import BASE_URL_HELP, REASONING_EFFORT_HELP, ServedModel
from sprout_hf.loading.models import DeviceOptions
from sprout_hf.loading.tasks import load_task
from sprout_hf.options import option, values_of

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
    examples: str | None = option(None, "Labelled rows for the prompt. They give the labels or the schema.")
    max_examples: int | None = option(
        None, f"How many examples go into the prompt. By default {DEFAULT_EXAMPLES}, or one for each label."
    )

    def __post_init__(self) -> None:
        words = [self.choices] if isinstance(self.choices, str) else list(map(str, self.choices or ()))
        self.choices = choices = [word.strip() for word in (words[0].split(",") if len(words) == 1 else words)]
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
        settings: An instance of each class in `SETTINGS`.
        given: The names of the settings that the user gave.
    """

    def __init__(self, model: str, data: str, settings: Sequence, given: Collection[str]) -> None:
        file_options, options, sampling, self.device_options = settings
        self.options: PredictOptions = options
        self.model, self.sampling = model, sampling.greedy_by_default(given)
        self.choices, self.column = options.choices, options.prediction_column
        if self.choices and (unused := {*_SAMPLING_FLAGS, "schema", "constrain", "base_url"}.intersection(given)):
            raise SproutError(f"--choices takes the likeliest label, so it has no use for --{min(unused)}")
        if options.base_url and (unused := {"device", "dtype"}.intersection(given)):
            raise SproutError(f"the server runs the model, so --{min(unused)} has no use; leave it out")
        stated, self.examples = StatedTask(options), list[Message]()
        self.task = stated.override(Task() if options.base_url or not model else load_task(model))
        if options.examples:
            stating = values_of(options, TaskOptions)
            reading = DataOptions(columns=options.columns, validation_fraction=0, **vars(file_options), **stating)
            reading.from_other_file = True
            constrain = options.constrain if "constrain" in given else bool(self.choices) or None
            examples = read_examples(options.examples, reading, self.task, options.max_examples, constrain)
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
    for choice in (choice for choice in choices if choice not in labels):
        if nearest := difflib.get_close_matches(choice.casefold(), by_lower_case, 1, 0 if complete else 0.9):
            raise SproutError(
                f"the model was not trained on {choice!r}; its nearest label is {by_lower_case[nearest[0]]!r}"
            )
        if choice.endswith(","):
            raise SproutError(f"the choice {choice!r} ends in a comma; write --choices a,b,c without spaces")
