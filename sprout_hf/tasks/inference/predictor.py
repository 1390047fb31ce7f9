"""A model with the settings that decide its answers. `sprout predict`, `sprout_hf.predict` and `load` all call it."""

import difflib
import hashlib
import logging
from collections import OrderedDict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import cast

import torch
from tqdm import tqdm

from sprout_hf.data.settings import FileOptions
from sprout_hf.engine.attention import enable_unpadded
from sprout_hf.engine.families import FAMILIES, family_of, untested_library
from sprout_hf.engine.int8 import has_int8_matmul
from sprout_hf.engine.layers import has_int8_form
from sprout_hf.engine.sampler import Sampling, continuation_logprobs
from sprout_hf.errors import SproutError
from sprout_hf.loading.configs import load_config
from sprout_hf.loading.devices import best_device, gains_from_int8
from sprout_hf.loading.models import DeviceOptions
from sprout_hf.tasks.definition.files import load_task
from sprout_hf.tasks.definition.stated import StatedTask, TaskDataOptions, TaskOptions
from sprout_hf.tasks.definition.task import Task
from sprout_hf.tasks.inference.examples import DEFAULT_EXAMPLES, read_examples
from sprout_hf.tasks.inference.models import AnswerOptions, LocalModel
from sprout_hf.tasks.inference.prompts import Answer, Prompt, as_prompt
from sprout_hf.tasks.inference.requests import Requests
from sprout_hf.tasks.inference.served import BASE_URL_HELP, REASONING_EFFORT_HELP, ServedModel
from sprout_hf.tokenization.rows import Message, Row, UnusableRecord, message
from sprout_hf.utils.in_memory import NameOrData
from sprout_hf.utils.options import option, values_of

logger = logging.getLogger(__name__)

_CPU = (None, "cpu")
_INT8_TYPES = ", ".join(name for name, family in FAMILIES.items() if family.class_prefix)
_KNOWN_ANSWERS = 10_000
_SAMPLING_FLAGS = ("temperature", "top_k", "top_p", "repetition_penalty", "max_new_tokens", "seed")


@dataclass(kw_only=True)
class PredictOptions(AnswerOptions):
    columns: str | None = option(None, "Which columns to read, as in prompt=question. By default as in training.")
    choices: list[str] | None = field(
        default=None, metadata={"help": "Answer with one of these, and its probability.", "metavar": "A,B,C"}
    )
    prediction_column: str = option("prediction", "The new column's name.")
    seed: int = option(0, "The seed, if you sample.")
    int8: bool | None = option(
        None, "On a CPU, answer in int8, and redo near-ties in float32. By default for short answers of a wide model."
    )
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


class Predictor:
    """A model's name, and how it is to answer. Building one checks the settings, so that bad ones fail before `load`.

    Args:
        given: The names of the settings that the user gave.
        data_options, asks_for_a_story: How `--examples` are read, and which of them count as stories.
    """

    model: LocalModel | ServedModel

    def __init__(
        self,
        name: str,
        file_options: FileOptions,
        options: PredictOptions,
        sampling: Sampling,
        device_options: DeviceOptions,
        given: Collection[str],
        data_options: type[TaskDataOptions] = TaskDataOptions,
        asks_for_a_story: Callable[[str], bool] | None = None,
    ) -> None:
        self.file_options, self.options, self.device_options = file_options, options, device_options
        self.name, self.sampling = name, sampling.greedy_by_default(given)
        self.choices = options.choices or []
        unused = {*_SAMPLING_FLAGS, "schema", "constrain", "base_url", "int8"}.intersection(given)
        if self.choices and unused:
            raise SproutError(f"--choices takes the likeliest label, so it has no use for --{min(unused)}")
        unused = {"device", "dtype", "int8"}.intersection(given)
        if options.base_url and unused:
            raise SproutError(f"the server runs the model, so --{min(unused)} has no use; leave it out")

        if options.int8 and (self.sampling.temperature or device_options.dtype or device_options.device not in _CPU):
            raise SproutError("--int8 is for greedy decoding on a CPU, without --dtype")

        self._known: OrderedDict[bytes, Answer] = OrderedDict()  # the latest greedy answers, by their prompt's hash
        self._stated = StatedTask(options)
        self.examples: list[Message] = []
        self.task = self._stated.override(Task() if options.base_url or not name else load_task(name))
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

    def requests(self, data: NameOrData) -> Requests:
        return Requests(data, self.options.columns, self.file_options, self.task, self._stated)

    def load(self) -> None:
        options = self.options
        if options.base_url:
            self.model = ServedModel(
                self.name, options.base_url, self.task, options.constrain, options.reasoning_effort
            )
        else:
            int8 = self._suits_int8() if options.int8 is None else options.int8
            device_options = DeviceOptions("cpu", "float32") if int8 else self.device_options
            self.use(LocalModel.load(self.name, device_options, self.task, options.constrain), int8)

    def _suits_int8(self) -> bool:
        """A long answer nearly always has a near-tie somewhere, so free text would only be written twice."""
        config, device = load_config(self.name), self.device_options
        if self.task.kind == "text" or self.task.has_preamble or self.choices or self.sampling.temperature:
            return False
        is_default_on_cpu = not device.dtype and (device.device or best_device(config)) == "cpu"
        has_layers = family_of(config.model_type).class_prefix is not None and not untested_library()
        return is_default_on_cpu and has_layers and has_int8_matmul() and gains_from_int8(config)

    def use(self, model: LocalModel, int8: bool = False) -> None:
        """Answer with this `model`, whose weights must not change from now on."""
        model.require_chat(Prompt([message("user", " ".join(self.choices) or "Hello")]))
        int8 = (int8 or bool(self.options.int8)) and enable_unpadded(model.model) and has_int8_form(model.model)
        if self.options.int8 and not int8:
            raise SproutError(f"--int8 needs an x86 CPU, and a float32 model of one of these types: {_INT8_TYPES}")
        model.prepare([Prompt([message("user", text)]).after(self.examples) for text in ("A", "1")], int8)
        self.model = model

    def prompt(self, requests: Requests, record: Row | UnusableRecord) -> Prompt:
        """Return the prompt for one of the `requests`, or raise `UnusableRecord` if the model cannot answer it."""
        prompt = self.model.with_defaults(as_prompt(requests.request(record))).after(self.examples)
        self.model.require_usable(prompt)
        return prompt

    def answer(
        self, requests: Requests, records: Mapping[int, Row | UnusableRecord], bar: tqdm | None = None
    ) -> dict[int, Answer | UnusableRecord]:
        """Have the local model answer numbered `records`, or say why it cannot. Seeds come from those numbers."""
        model = cast(LocalModel, self.model)
        prompts, choice_tokens = {}, []
        outcomes: dict[int, Answer | UnusableRecord] = {}
        for number, record in records.items():
            try:
                prompt = self.prompt(requests, record)
                choice_tokens += [model.tokenize_choice(prompt, choice) for choice in self.choices]
                prompts[number] = prompt
            except UnusableRecord as problem:
                outcomes[number] = problem
        if self.choices:
            answers = self._choose(model, list(prompts.values()), choice_tokens)
        elif not self.sampling.temperature:
            answers = self._answer_once(model, list(prompts.values()), bar)
        else:
            answers = model.answer(list(prompts.values()), self.sampling, self.options.seed, list(prompts), bar)
        outcomes.update(zip(prompts, answers, strict=True))
        return {number: outcomes[number] for number in records}

    def _answer_once(self, model: LocalModel, prompts: list[Prompt], bar: tqdm | None) -> list[Answer]:
        """Decode greedily, and take a repeated prompt's answer from among the latest ones."""
        keys, known = [hashlib.sha256(ascii(prompt.row()).encode()).digest() for prompt in prompts], self._known
        new = {key: prompt for key, prompt in zip(keys, prompts, strict=True) if key not in known}
        known.update(zip(new, model.answer(list(new.values()), self.sampling, 0, range(len(new)), bar), strict=True))
        answers = [known[key] for key in keys]
        for key in keys:
            known.move_to_end(key)
        while len(known) > _KNOWN_ANSWERS:
            known.popitem(last=False)
        return answers

    def _choose(
        self, model: LocalModel, prompts: list[Prompt], pairs: list[tuple[list[int], list[int]]]
    ) -> list[Answer]:
        """Answer each prompt with its likeliest choice, whose probability is its share among the choices."""
        starts, continuations = [pair[0] for pair in pairs], [pair[1] for pair in pairs]
        logprobs = continuation_logprobs(model.model, starts, continuations, self.sampling.batch_size, model.prepared)
        probabilities, best = torch.tensor(logprobs).view(-1, len(self.choices)).softmax(1).max(1)
        return [
            Answer(self.choices[index], True, [], probability=probability, input_cut=model.is_cut(prompt))
            for prompt, index, probability in zip(prompts, best.tolist(), probabilities.tolist(), strict=True)
        ]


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
