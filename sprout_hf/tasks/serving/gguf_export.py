"""Choose a GGUF file's type, write it, and check its rounded weights."""

import logging
import shlex
from pathlib import Path

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from sprout_hf.engine.sampler import DEFAULT_NEW_TOKENS
from sprout_hf.errors import SproutError
from sprout_hf.loading.configs import load_config
from sprout_hf.loading.inspection import context_length
from sprout_hf.tasks.definition.answers import reference_of
from sprout_hf.tasks.definition.task import Task
from sprout_hf.tasks.runs.trained_rows import load_training_sample
from sprout_hf.tasks.serving.converter import converter_command
from sprout_hf.tasks.serving.folders import load_merged
from sprout_hf.tasks.serving.gguf_files import read_weights, require_gguf_form, write_gguf
from sprout_hf.tasks.serving.gguf_vocabulary import NoGGUFForm
from sprout_hf.tasks.serving.request import PromptLayout, chat_request, write_request
from sprout_hf.tasks.serving.rounding import FEWEST_PROMPTS, LEAST_AGREEMENT, RoundingCheck, unseen_rows
from sprout_hf.tokenization.chat import ChatFormat
from sprout_hf.utils.in_memory import NameOrData

logger = logging.getLogger(__name__)

_SPARE_TOKENS = 32  # for what the chat template writes around an answer
_SMALLEST_FIRST = ("q4_0", "q5_0", "q8_0")


class GGUFExport:
    """Writes a model as a GGUF file. If there are unseen rows, it checks the rounded weights on them."""

    model: PreTrainedModel
    tokenizer: PreTrainedTokenizerBase

    def __init__(self, name: str, task: Task, layout: PromptLayout, outtype: str, prompts: NameOrData | None) -> None:
        self.name, self.task, self.layout, self.outtype = name, task, layout, outtype
        self.rows = [] if outtype == "f32" else unseen_rows(name, task, prompts)

    def write(self, path: Path) -> None:
        config = load_config(self.name)
        try:
            require_gguf_form(config)
            self._write_checked(path, as_llama=config.model_type == "sprout")
        except NoGGUFForm as feature:
            raise SproutError(
                f"GGUF export does not cover {feature}; run `sprout export {shlex.quote(self.name)} merged`, and then "
                f"llama.cpp's `{converter_command(config, self.outtype)}`"
            ) from None

    def _write_checked(self, path: Path, as_llama: bool) -> None:
        self.model, self.tokenizer = load_merged(self.name, as_llama)
        check = RoundingCheck(self.rows, self.task, self.model, self.tokenizer) if self.rows else None
        candidates = self._candidates()
        for outtype in candidates:
            write_gguf(self.model, self.tokenizer, path, outtype, self.task)
            if not check:
                break
            read_weights(path, self.model)
            agreement = check.agreement(check.add(outtype, path.stat().st_size, self.model))
            if agreement >= LEAST_AGREEMENT or outtype == candidates[-1]:
                logger.info("%s", check.table())
                break
            del self.model  # its weights are rounded now, and loading them again needs less memory than a copy
            self.model = load_merged(self.name, as_llama)[0]
        self.outtype = outtype

    def _candidates(self) -> tuple[str, ...]:
        if self.outtype != "auto":
            return (self.outtype,)
        if len(self.rows) >= FEWEST_PROMPTS:
            return _SMALLEST_FIRST
        if self.task.has_one_answer:
            logger.info(
                "The type is q8_0. To try smaller ones, give --prompts with at least %d unseen rows.", FEWEST_PROMPTS
            )
        return _SMALLEST_FIRST[-1:]

    def write_request(self, path: Path) -> bool:
        """Write an example request, and return whether it is there. A base model takes no messages, and gets none."""
        if not self.tokenizer.chat_template:
            return False
        request = chat_request(self.task, ChatFormat(self.tokenizer), self.layout, self._token_limit())
        return write_request(path, request)

    def _token_limit(self) -> int:
        """Leave room for twice the longest trained answer. A server's model may repeat itself until the limit."""
        most = min(DEFAULT_NEW_TOKENS, context_length(self.model.config))
        answers = list(filter(None, map(reference_of, load_training_sample(self.name))))
        if not answers or self.task.kind == "text" or self.task.has_preamble:  # these grow with their input
            return most
        return min(most, 2 * max(len(self.tokenizer.encode(answer)) for answer in answers) + _SPARE_TOKENS)

    def describe(self, path: Path) -> str:
        return f"{path} ({self.outtype}, {path.stat().st_size / 1e6:,.1f} MB)"
