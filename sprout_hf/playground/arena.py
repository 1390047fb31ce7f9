"""The playground's models, and two answers to one prompt."""

import html
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import zip_longest

from sprout_hf.data.messages import message
from sprout_hf.engine.sampler import Sampling
from sprout_hf.errors import SproutError
from sprout_hf.evaluation.streaming import Stream
from sprout_hf.interop.cards import task_of
from sprout_hf.loading.devices import Placement
from sprout_hf.loading.models import encoder_of, load_placed
from sprout_hf.stories.format import parse_instruction, split_words
from sprout_hf.stories.prompts import required_by
from sprout_hf.stories.report import highlight


class Contender:
    def __init__(self, name: str, placement: Placement) -> None:
        self.model, self.tokenizer = load_placed(name, placement)
        self.encoder = encoder_of(self.model, self.tokenizer)
        self.encoder.prompt([message("user", "Hello")])  # what cannot chat is refused before the page opens
        task = task_of(name)
        self.writes_stories = bool(task["request"]) if task else self.model.config.model_type == "sprout"


@dataclass
class Duel:
    prompt: list[dict]
    streams: list[Stream]
    finished: bool = False

    @classmethod
    def of(
        cls,
        contenders: Sequence[Contender],
        system: str,
        text: str,
        sampling: Sampling,
        seed: int | None,
        guide: bool = False,
    ) -> "Duel":
        if not text.strip():
            raise SproutError("write a message first")
        prompt = [*[message("system", system)] * bool(system.strip()), message("user", text)]
        # One model against itself needs two seeds.
        seeds = [seed, seed if seed is None or contenders[0] is not contenders[1] else seed + 1]
        sides, required = zip(contenders, seeds, strict=True), required_by(text) if guide else None
        if guide and not required:
            raise SproutError("the guide needs words or a sentence")
        return cls(
            prompt,
            [Stream(c.model, c.tokenizer, c.encoder.prompt(prompt), sampling, own, required) for c, own in sides],
        )

    def __iter__(self) -> Iterator[None]:
        """A token of each in turn, in one thread."""
        yield from (None for _ in zip_longest(*self.streams))
        self.finished = True

    def as_html(self) -> list[str]:
        asked, panels = parse_instruction(self.prompt[-1]["content"]), []
        for stream in self.streams:
            pieces = highlight(stream.text, split_words(asked.get("words", "")), asked.get("sentence", ""))
            body = "".join(f'<mark class="{k}">{as_text(t)}</mark>' if k else as_text(t) for k, t in pieces)
            note = (
                f"<small> [cut off after {stream.length} tokens]</small>" if self.finished and not stream.ended else ""
            )
            panels.append(f'<div class="answer">{body}{note}</div>')
        return panels


def as_text(text: str) -> str:
    """Gradio also runs its HTML through two template languages."""
    return html.escape(text).translate({ord(char): f"&#{ord(char)};" for char in "{}$`\\"})
