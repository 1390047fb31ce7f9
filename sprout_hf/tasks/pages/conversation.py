"""One browser's conversation with one or two models."""

import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import zip_longest

from sprout_hf.engine.sampler import Sampling
from sprout_hf.errors import SproutError
from sprout_hf.tasks.inference.models import CONTEXT_IS_FULL, LocalModel
from sprout_hf.tasks.inference.prompts import Guidance, Prompt, Stream
from sprout_hf.tokenization.rows import Message, message

_ONE_STEP_AT_A_TIME = threading.Lock()  # all browsers share the models


@dataclass(frozen=True)
class Contender:
    """A model on the page, with how it decodes."""

    name: str
    model: LocalModel
    sampling: Sampling


@dataclass
class Contest:
    """A prompt, and its answers as they are written."""

    prompt: list[Message]
    authors: Sequence[Contender]
    streams: list[Stream]
    is_running: bool = True
    preferred: str | None = None  # the answer that won the vote, or a correction
    has_vote: bool = False
    edited_side: int | None = None  # whose answer is in the editor

    def __iter__(self) -> Iterator[None]:
        """Write one more token of each answer per iteration, until they end or `is_running` is cleared."""
        steps = zip_longest(*self.streams)
        while self.is_running:
            with _ONE_STEP_AT_A_TIME:
                self.is_running = next(steps, None) is not None and self.is_running
            yield


@dataclass
class Conversation:
    """The earlier turns, which go on with the preferred answer or else the first, and the latest contest."""

    turns: list[Message] = field(default_factory=list)
    contest: Contest | None = None
    status: str = ""

    def stop(self) -> None:
        if self.contest and self.contest.is_running:
            self.contest.is_running, self.status = False, "Stopped."

    def restart(self) -> None:
        self.stop()
        self.turns, self.contest, self.status = [], None, ""

    def ask(
        self,
        authors: Sequence[Contender],
        system: str,
        text: str,
        seed: int | None,
        guidance: Guidance | None,
        alone: bool,
    ) -> Contest:
        """Begin the answers to `text`, and stop any that are being written. With `alone`, no earlier turn is sent."""
        if not text.strip():
            raise SproutError("write a message first")
        forgets = alone or any(author.model.task.one_turn for author in authors)
        turns = [] if forgets else self._turns_so_far()
        opening = [message("system", system)] if system.strip() else []
        whole = [*opening, *turns, message("user", text)]
        prompt = whole
        for author in authors:
            prompt = author.model.within_context(prompt, author.sampling)

        # A model that is compared with itself needs two seeds, and if it is greedy, one answer is all that it has.
        seeds = [seed, seed]
        if authors[0].name == authors[1].name:
            if not authors[0].sampling.temperature:
                authors = authors[:1]
            elif seed is not None:
                seeds = [seed, seed + 1]
        streams = [
            author.model.stream(Prompt(prompt, guidance=guidance), author.sampling, own)
            for author, own in zip(authors, seeds, strict=False)
        ]
        self.stop()
        self.turns, self.contest = turns, Contest(prompt, authors, streams)
        self.status = f"Note: {CONTEXT_IS_FULL}" if len(prompt) < len(whole) else ""
        return self.contest

    def _turns_so_far(self) -> list[Message]:
        """Return the earlier turns, followed by the latest message and its answer unless that is blank."""
        if not self.contest:
            return self.turns
        answer = self.contest.preferred or self.contest.streams[0].text
        if not answer.strip():
            return self.turns
        return [*self.turns, self.contest.prompt[-1], message("assistant", answer)]
