"""A conversation with one local model."""

import logging
from collections.abc import Collection

from sprout_hf.engine.sampler import Sampling
from sprout_hf.loading.models import DeviceOptions
from sprout_hf.tasks.definition.files import load_task
from sprout_hf.tasks.definition.stated import StatedTask
from sprout_hf.tasks.definition.task import Task
from sprout_hf.tasks.inference.models import CONTEXT_IS_FULL, AnswerOptions, LocalModel
from sprout_hf.tasks.inference.prompts import INPUT_WAS_CUT, Prompt, Stream
from sprout_hf.tokenization.rows import Message, message

logger = logging.getLogger(__name__)


def chat_sampling(task: Task, sampling: Sampling, given: Collection[str]) -> Sampling:
    """Return how a model decodes in a conversation: by default greedily if a prompt has one right answer."""
    return sampling.greedy_by_default(given) if task.has_one_answer else sampling


class Chat:
    """Loads the model `name`, and holds the turns that it has been through.

    Args:
        given: The names of the settings that the user gave.
        history: Remember the earlier turns, even if the model was trained on single messages.
    """

    def __init__(
        self,
        name: str,
        options: AnswerOptions,
        sampling: Sampling,
        device_options: DeviceOptions,
        given: Collection[str],
        history: bool = False,
    ) -> None:
        task = StatedTask(options).override(load_task(name))
        self.sampling = chat_sampling(task, sampling, given)
        self.model = LocalModel.load(name, device_options, task, options.constrain)
        self.model.require_chat()
        self.remembers = history or not task.one_turn
        self._turns: list[Message] = []
        self._asked: list[Message] = []

    def restart(self) -> None:
        self._turns = []

    def ask(self, text: str, seed: int | None) -> Stream:
        """Begin the answer to `text`. Neither joins the conversation until `keep` is called."""
        self._asked = self.model.within_context([*self._turns, message("user", text)], self.sampling)
        if len(self._asked) <= len(self._turns):
            logger.warning("Note: %s", CONTEXT_IS_FULL)
        if self.model.is_cut(Prompt(self._asked)):
            logger.warning("Note: %s.", INPUT_WAS_CUT)
        return self.model.stream(Prompt(self._asked), self.sampling, seed)

    def keep(self, answer: str) -> None:
        """Go on from the last message and its `answer`, or raise if the model could not read that answer again."""
        self.model.row_tokenizer.check(answer)
        if self.remembers:
            self._turns = [*self._asked, message("assistant", answer)]
