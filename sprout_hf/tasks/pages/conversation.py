"""One browser's conversation with one or two models."""

import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import zip_longest

from sprout_hf.engine.sampler import Sampling
from sprout_hf.errors import SproutError
from sprout_hf.tasks.inference.models import CONTEXT_IS_FULL, LocalModel
from sprout_hf.tasks.inference.prompts import INPUT_WAS_CUT, Guidance, Prompt, Stream
from sprout_hf.tokenization.rows import Message, message

_ONE_STEP_AT_A_TIME = threading.Lock()  # all browsers share the models
_FEWEST_NEW_TOKENS = 8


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
    is_alone: bool = False  # it comes from a form, and is no part of the conversation
    preferred: str | None = None  # the answer that won the vote, or a correction
    winner: int | None = None  # the side that won the vote
    corrections: dict[int, str] = field(default_factory=dict)  # by side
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
        is_one_turn = any(author.model.task.one_turn for author in authors)
        kept = [] if is_one_turn else self._turns_so_far()
        turns = [] if alone else kept
        opening = [message("system", system)] if system.strip() else []
        whole = [*opening, *turns, message("user", text)]
        prompt = whole
        for author in authors:
            prompt = author.model.within_context(prompt, author.sampling)
            if len(author.model.tokenize(Prompt(prompt))) >= author.model.row_tokenizer.max_length - _FEWEST_NEW_TOKENS:
                raise SproutError(f"this message is too long for {author.name}; shorten it, and send it again")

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
        self.turns, self.contest = kept, Contest(prompt, authors, streams, is_alone=alone)
        self.status = f"Note: {CONTEXT_IS_FULL}" if len(prompt) < len(whole) else ""
        if any(author.model.is_cut(Prompt(prompt)) for author in authors):
            self.status = f"Note: {INPUT_WAS_CUT}."
        return self.contest

    def _turns_so_far(self) -> list[Message]:
        """Return the earlier turns, followed by the latest message and its answer unless that is blank."""
        if not self.contest or self.contest.is_alone:
            return self.turns
        answer = self.contest.preferred or self.contest.streams[0].text
        if not answer.strip():
            return self.turns
        return [*self.turns, self.contest.prompt[-1], message("assistant", answer)]
