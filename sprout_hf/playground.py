"""A Gradio page that compares two models' answers and saves votes as DPO pairs. It needs the `playground` extra."""

import html
import json
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import zip_longest
from pathlib import Path

import gradio as gr
from starlette.datastructures import Headers
from starlette.middleware import Middleware
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from sprout_hf.data.formats import message
from sprout_hf.data.records import Message
from sprout_hf.data.stories import highlight, parse_instruction, split_words, story_instruction
from sprout_hf.data.task import Task
from sprout_hf.engine.sampler import DEFAULT_NEW_TOKENS, Sampling
from sprout_hf.errors import SproutError, as_sprout_error
from sprout_hf.inference.models import LocalModel
from sprout_hf.inference.prompts import Prompt, Stream, required_by
from sprout_hf.storage import require_writable

_SECONDS_BETWEEN_UPDATES = 0.05
_EMPTY = '<div class="answer"></div>'
_CSS = """
.answer { white-space: pre-wrap; overflow-wrap: anywhere; min-height: 8rem; padding: .8rem; line-height: 1.5;
          border: 1px solid var(--border-color-primary); border-radius: var(--radius-lg); }
.answer mark { color: inherit; border-radius: .2rem; }
.answer .word { background: #f5c51888; font-weight: 600; }
.answer .sentence { background: #3b82f644; }
.html-container { padding: 0 !important; }
#status { min-height: 1.5rem; overflow-wrap: anywhere; }
"""


class Votes:
    """A JSONL file of preference pairs, to which each vote adds a row."""

    def __init__(self, path: Path) -> None:
        self.path = path
        require_writable(path)
        if path.suffix != ".jsonl":
            raise SproutError("--votes must end in .jsonl")
        if path.exists():
            with as_sprout_error(f"{path} is no file of votes; choose another --votes"), path.open("rb") as file:
                first = json.loads(file.readline().strip() or b"null")
                columns = ("prompt", "chosen", "rejected")
                if first is not None and not all(isinstance(first[column], list) for column in columns):
                    raise ValueError("its rows are not conversations")

    def add(self, prompt: list[Message], chosen: str, rejected: str) -> int:
        """Append a pair, and return how many the file now holds."""
        if not chosen.strip() or not rejected.strip() or chosen.strip() == rejected.strip():
            raise SproutError("only two different answers make a pair")
        row = {"prompt": prompt, "chosen": [message("assistant", chosen)], "rejected": [message("assistant", rejected)]}
        with as_sprout_error(f"cannot write {self.path}"):
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with self.path.open("ab+") as file:
                file.seek(0)
                lines = file.readlines()
                lacks_newline = bool(lines) and not lines[-1].endswith(b"\n")  # as an editor may leave it
                file.write(b"\n" * lacks_newline + json.dumps(row, ensure_ascii=False).encode() + b"\n")
        return 1 + sum(bool(line.strip()) for line in lines)


@dataclass
class Comparison:
    """Two models' answers to one prompt, which are generated as it is iterated."""

    prompt: list[dict]
    streams: list[Stream]
    finished: bool = False

    @classmethod
    def of(
        cls,
        models: Sequence[LocalModel],
        system: str,
        text: str,
        sampling: Sampling,
        seed: int | None,
        guide: bool = False,
    ) -> "Comparison":
        if not text.strip():
            raise SproutError("write a message first")
        prompt = [message("system", system)] if system.strip() else []
        prompt.append(message("user", text))
        # A model that is compared with itself needs two seeds, or it would give the same answer twice.
        seeds = [seed, seed if seed is None or models[0] is not models[1] else seed + 1]
        required = required_by(text) if guide else None
        if guide and not required:
            raise SproutError("the guide needs words or a sentence")
        streams = [
            side.stream(Prompt(prompt, required=required), sampling, side_seed)
            for side, side_seed in zip(models, seeds, strict=True)
        ]
        return cls(prompt, streams)

    def __iter__(self) -> Iterator[None]:
        """Generate one token of each answer per iteration, in one thread."""
        yield from (None for _ in zip_longest(*self.streams))
        self.finished = True

    def as_html(self) -> list[str]:
        """Render each answer, with the requested words and sentence highlighted."""
        request, panels = parse_instruction(self.prompt[-1]["content"]), []
        for stream in self.streams:
            pieces = highlight(stream.text, split_words(request.get("words", "")), request.get("sentence", ""))
            body = "".join(
                f'<mark class="{kind}">{_escape(text)}</mark>' if kind else _escape(text) for kind, text in pieces
            )
            if self.finished and not stream.ended:
                body += f"<small> [cut off after {stream.length} tokens]</small>"
            panels.append(f'<div class="answer">{body}</div>')
        return panels


def _escape(text: str) -> str:
    """Escape `text` for HTML, and for the two template languages that Gradio runs its HTML through."""
    return html.escape(text).translate({ord(char): f"&#{ord(char)};" for char in "{}$`\\"})


class _SameOriginOnly:
    """Middleware that rejects cross-site requests, and the file uploads that every Gradio app would accept."""

    def __init__(self, app: ASGIApp) -> None:
        self.app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "lifespan":
            headers = Headers(scope=scope)
            origin = f"http://{headers.get('host')}"
            is_followed_link = scope.get("method") == "GET" and headers.get("sec-fetch-dest") == "document"
            is_marked_foreign = headers.get("sec-fetch-site", "none") not in ("none", "same-origin")
            is_foreign = headers.get("origin", origin) != origin or (is_marked_foreign and not is_followed_link)
            is_upload = "upload" in scope["path"].split("/") or "multipart" in headers.get("content-type", "").lower()
            if is_foreign or is_upload:
                response = PlainTextResponse("This server answers its own page alone, and takes no files.", 403)
                await response(scope, receive, send)
                return
        await self.app(scope, receive, send)


class Page:
    """The page's widgets and their event handlers."""

    def __init__(self, models: Mapping[str, LocalModel], sampling: Sampling, votes: Votes, system: str = "") -> None:
        self.models, self.sampling, self.votes = models, sampling, votes
        for model in models.values():
            model.require_chat()
        with gr.Blocks(title="Sprout playground", analytics_enabled=False) as self.blocks:
            self.comparison = gr.State()
            self._add_prompt()
            self._add_settings(system)
            self._add_answers()
            self._connect()

    def serve(self, port: int | None) -> str:
        """Start the server, on loopback, and return its address."""
        # Checking the host name stops DNS rebinding, where another site points its name at this address.
        only_local = Middleware(TrustedHostMiddleware, allowed_hosts=["127.0.0.1", "localhost"])
        theme = gr.themes.Base(primary_hue="green", font=["system-ui", "sans-serif"], font_mono=["monospace"])
        try:
            return self.blocks.launch(
                server_name="127.0.0.1",
                server_port=port,
                share=False,
                ssr_mode=False,
                mcp_server=False,
                enable_monitoring=False,
                run_history=False,
                footer_links=[],
                quiet=True,
                prevent_thread_lock=True,
                theme=theme,
                css=_CSS,
                app_kwargs={"middleware": [only_local, Middleware(_SameOriginOnly)]},
            )[1]
        except OSError as error:
            taken = f"port {port}" if port else "every usual port"
            raise SproutError(f"{taken} is taken; choose another --port") from error

    def _add_prompt(self) -> None:
        writes_stories = any(map(_writes_stories, self.models.values()))
        gr.HTML("<h1>Sprout playground</h1>", padding=False)
        with gr.Tabs(selected="story" if writes_stories else "message"):
            with gr.Tab("Story", id="story", visible=writes_stories):
                with gr.Row():
                    words = gr.Textbox(label="Words", placeholder="cat, river, brave")
                    features = gr.Textbox(label="Features", placeholder="Dialogue")
                with gr.Row():
                    sentence = gr.Textbox(label="Sentence", placeholder="A sentence to include")
                    summary = gr.Textbox(label="Summary", placeholder="What should happen")
                self.guide = gr.Checkbox(label="Guide the decoding to use the words and the sentence", container=False)
                self.fields = {"words": words, "features": features, "sentence": sentence, "summary": summary}
                with gr.Row():
                    self.write = gr.Button("Write", variant="primary", min_width=100)
                    self.stops = [gr.Button("Stop", min_width=100)]
            with gr.Tab("Message", id="message"):
                self.message = gr.Textbox(label="Your message", lines=3)
                with gr.Row():
                    self.send = gr.Button("Send", variant="primary", min_width=100)
                    self.stops.append(gr.Button("Stop", min_width=100))

    def _add_settings(self, system: str) -> None:
        initial = self.sampling
        with gr.Accordion("Settings", open=False):
            self.system = gr.Textbox(system, label="System message")
            with gr.Row():
                self.settings = {
                    "temperature": gr.Slider(0, max(2, initial.temperature), initial.temperature, label="Temperature"),
                    "top_k": gr.Slider(0, max(200, initial.top_k), initial.top_k, step=1, label="Top-k"),
                    "top_p": gr.Slider(min(0.01, initial.top_p), 1, initial.top_p, label="Top-p"),
                    "max_new_tokens": gr.Number(
                        initial.max_new_tokens or DEFAULT_NEW_TOKENS, label="Max new tokens", precision=0
                    ),
                }
                self.seed = gr.Textbox(label="Seed", placeholder="random")

    def _add_answers(self) -> None:
        names, self.pickers, self.answers, self.buttons = list(self.models), [], [], []
        with gr.Row():
            for side, name in (("A", names[0]), ("B", names[1] if len(names) > 1 else names[0])):
                with gr.Column(min_width=280):
                    self.pickers.append(gr.Dropdown(names, value=name, label=f"Model {side}", filterable=False))
                    self.answers.append(gr.HTML(_EMPTY, elem_id=f"answer-{side}", padding=False))
                    self.buttons.append(gr.Button(f"{side} is better", interactive=False))
        self.status = gr.HTML(elem_id="status", padding=False)

    def _connect(self) -> None:
        shared = {self.system, self.seed, *self.settings.values(), *self.pickers}
        outputs = [self.comparison, *self.answers, *self.buttons, self.status]
        quiet: dict = {"api_visibility": "private", "show_progress": "hidden"}
        starts: list[tuple[list, set]] = [
            (
                [self.write.click, *(box.submit for box in self.fields.values())],
                shared | {*self.fields.values(), self.guide},
            ),
            ([self.send.click, self.message.submit], shared | {self.message}),
        ]
        running = [
            gr.on(events, self._answer, inputs, outputs, concurrency_id="models", **quiet) for events, inputs in starts
        ]
        gr.on([stop.click for stop in self.stops], lambda: "Stopped.", None, self.status, cancels=running, **quiet)
        for side, button in enumerate(self.buttons):
            button.click(
                partial(self._vote, side),
                self.comparison,
                [self.comparison, *self.buttons, self.status],
                concurrency_id="votes",
                **quiet,
            )

    def _answer(self, values: dict) -> Iterator[list[object]]:
        yield [None, _EMPTY, _EMPTY, *_can_vote(False), ""]
        try:
            comparison, last_update = self._start(values), 0.0
            for _ in comparison:
                if time.monotonic() - last_update > _SECONDS_BETWEEN_UPDATES:
                    yield [None, *comparison.as_html(), gr.skip(), gr.skip(), gr.skip()]
                    last_update = time.monotonic()
        except SproutError as error:
            yield [None, _EMPTY, _EMPTY, *_can_vote(False), _escape(f"Error: {error}")]
        else:
            yield [comparison, *comparison.as_html(), *_can_vote(True), ""]

    def _start(self, values: dict) -> Comparison:
        text = values.get(self.message)
        if self.message not in values:
            text = story_instruction(**{name: values[box] or "" for name, box in self.fields.items()})
        if (seed := (values[self.seed] or "").strip()) and not seed.isdecimal():
            raise SproutError("the seed is a whole number, or empty")
        sampling = replace(self.sampling, **{name: values[widget] for name, widget in self.settings.items()})
        models = [self.models[values[picker]] for picker in self.pickers]
        system, guide = values[self.system] or "", values.get(self.guide, False)
        return Comparison.of(models, system, text or "", sampling, int(seed) if seed else None, guide)

    def _vote(self, side: int, comparison: Comparison | None) -> list[object]:
        if comparison is None:  # a second click on the same comparison
            return [gr.skip()] * 4
        chosen, rejected = comparison.streams[side], comparison.streams[1 - side]
        try:
            status = f"Saved vote {self.votes.add(comparison.prompt, chosen.text, rejected.text)} to {self.votes.path}."
        except SproutError as error:
            return [comparison, *_can_vote(True), _escape(f"Not saved: {error}.")]
        warning = "" if chosen.ended else " That answer was cut off, and training would teach it to stop there."
        return [None, *_can_vote(False), _escape(status + warning)]


def _writes_stories(local: LocalModel) -> bool:
    return bool(local.task.request) or (local.task == Task() and local.model.config.model_type == "sprout")


def _can_vote(enabled: bool) -> list[dict]:
    return [gr.update(interactive=enabled) for _ in "AB"]
