"""One browser's conversation with one or two models."""

import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import zip_longest

from sprout_hf.data.formats import message
from sprout_hf.data.records import Message
from sprout_hf.engine.sampler import Sampling
from sprout_hf.errors import SproutError
from sprout_hf.inference.models import CONTEXT_IS_FULL, LocalModel
from sprout_hf.inference.prompts import Prompt, Stream, required_by

_ONE_STEP_AT_A_TIME = threading.Lock()  # all browsers share the models


@dataclass(frozen=True)
class Contender:
    """A model on the page, with how it decodes."""

    name: str
    model: LocalModel
    sampling: Sampling


@dataclass
class Exchange:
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
    """The earlier turns, which go on with the preferred answer or else the first, and the latest exchange."""

    turns: list[Message] = field(default_factory=list)
    exchange: Exchange | None = None
    status: str = ""

    def stop(self) -> None:
        if self.exchange and self.exchange.is_running:
            self.exchange.is_running, self.status = False, "Stopped."

    def restart(self) -> None:
        self.stop()
        self.turns, self.exchange, self.status = [], None, ""

    def ask(
        self, authors: Sequence[Contender], system: str, text: str, seed: int | None, guide: bool, alone: bool
    ) -> Exchange:
        """Begin the answers to `text`, and stop any that are being written. With `alone`, no earlier turn is sent."""
        if not text.strip():
            raise SproutError("write a message first")
        if not (required := required_by(text) if guide else None) and guide:
            raise SproutError("the guide needs words or a sentence")
        turns, last = self.turns, self.exchange
        if last and (answer := last.preferred or last.streams[0].text).strip():
            turns = [*turns, last.prompt[-1], message("assistant", answer)]
        turns = [] if alone or any(author.model.task.one_turn for author in authors) else turns
        prompt = whole = [*([message("system", system)] if system.strip() else []), *turns, message("user", text)]
        for author in authors:
            prompt = author.model.within_context(prompt, author.sampling)
        # A model that is compared with itself needs two seeds, and if it is greedy, one answer is all that it has.
        is_same = authors[0].name == authors[1].name
        authors = authors[:1] if is_same and not authors[0].sampling.temperature else authors
        seeds = [seed, seed + is_same if seed is not None else None]
        streams = [
            author.model.stream(Prompt(prompt, required=required), author.sampling, own)
            for author, own in zip(authors, seeds, strict=False)
        ]
        self.stop()
        self.turns, self.exchange = turns, Exchange(prompt, authors, streams)
        self.status = f"Note: {CONTEXT_IS_FULL}" if len(prompt) < len(whole) else ""
        return self.exchange
