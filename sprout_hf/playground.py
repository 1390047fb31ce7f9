"""A web page for trying and comparing models. It needs the `playground` extra."""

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
from sprout_hf.data.stories import parse_instruction, split_words, story_instruction
from sprout_hf.engine.sampler import DEFAULT_NEW_TOKENS, Sampling
from sprout_hf.errors import SproutError, as_sprout_error
from sprout_hf.evaluation.prompts import Stream
from sprout_hf.evaluation.stories import highlight, required_by
from sprout_hf.interop.cards import task_of
from sprout_hf.loading.models import DeviceOptions, load_on_device, row_tokenizer_of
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
    def __init__(self, path: Path) -> None:
        self.path = path
        require_writable(path)
        if path.suffix != ".jsonl":
            raise SproutError("--votes must end in .jsonl")
        if path.exists():
            with as_sprout_error(f"{path} is no file of votes; choose another --votes"), path.open("rb") as file:
                first = json.loads(file.readline().strip() or b"null")
                if first is not None and not all(
                    isinstance(first[key], list) for key in ("prompt", "chosen", "rejected")
                ):
                    raise ValueError("its rows are not conversations")

    def add(self, prompt: list[Message], chosen: str, rejected: str) -> int:
        """The result is how many there are now."""
        if not chosen.strip() or not rejected.strip() or chosen.strip() == rejected.strip():
            raise SproutError("only two different answers make a pair")
        row = {"prompt": prompt, "chosen": [message("assistant", chosen)], "rejected": [message("assistant", rejected)]}
        with as_sprout_error(f"cannot write {self.path}"):
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with self.path.open("ab+") as file:
                file.seek(0)
                lines = file.readlines()
                unended = bool(lines) and not lines[-1].endswith(b"\n")  # as an editor may leave it
                file.write(b"\n" * unended + json.dumps(row, ensure_ascii=False).encode() + b"\n")
        return 1 + sum(bool(line.strip()) for line in lines)


class LoadedModel:
    def __init__(self, name: str, device_options: DeviceOptions) -> None:
        self.model, self.tokenizer = load_on_device(name, device_options)
        self.row_tokenizer = row_tokenizer_of(self.model, self.tokenizer)
        self.row_tokenizer.prompt([message("user", "Hello")])  # what cannot chat is refused before the page opens
        task = task_of(name)
        self.writes_stories = bool(task["request"]) if task else self.model.config.model_type == "sprout"


@dataclass
class Comparison:
    prompt: list[dict]
    streams: list[Stream]
    finished: bool = False

    @classmethod
    def of(
        cls,
        contenders: Sequence[LoadedModel],
        system: str,
        text: str,
        sampling: Sampling,
        seed: int | None,
        guide: bool = False,
    ) -> "Comparison":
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
            [Stream(c.model, c.tokenizer, c.row_tokenizer.prompt(prompt), sampling, own, required) for c, own in sides],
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


class _OwnPageOnly:
    """Refuse what other sites send through the user's browser, and the uploads that every Gradio app would take."""

    def __init__(self, app: ASGIApp) -> None:
        self.app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "lifespan":
            headers = Headers(scope=scope)
            own_origin = f"http://{headers.get('host')}"
            is_followed_link = scope.get("method") == "GET" and headers.get("sec-fetch-dest") == "document"
            is_marked_foreign = headers.get("sec-fetch-site", "none") not in ("none", "same-origin")
            is_foreign = headers.get("origin", own_origin) != own_origin or (is_marked_foreign and not is_followed_link)
            is_upload = "upload" in scope["path"].split("/") or "multipart" in headers.get("content-type", "").lower()
            if is_foreign or is_upload:
                await PlainTextResponse("This server answers its own page alone, and takes no files.", 403)(
                    scope, receive, send
                )
                return
        await self.app(scope, receive, send)


class Page:
    def __init__(self, contenders: Mapping[str, LoadedModel], sampling: Sampling, votes: Votes) -> None:
        self.contenders, self.sampling, self.votes = contenders, sampling, votes
        with gr.Blocks(title="Sprout playground", analytics_enabled=False) as self.blocks:
            self.duel = gr.State()
            self._add_prompt()
            self._add_settings()
            self._add_answers()
            self._connect()

    def serve(self, port: int | None) -> str:
        """Start the server, on loopback, and return its address."""
        # Another site could point a name of its own at this address.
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
                app_kwargs={"middleware": [only_local, Middleware(_OwnPageOnly)]},
            )[1]
        except OSError as error:
            raise SproutError(
                f"{f'port {port}' if port else 'every usual port'} is taken; choose another --port"
            ) from error

    def _add_prompt(self) -> None:
        stories = [own.writes_stories for own in self.contenders.values()]
        gr.HTML("<h1>Sprout playground</h1>", padding=False)
        with gr.Tabs(selected="story" if any(stories) else "message"):
            with gr.Tab("Story", id="story", visible=any(stories)):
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

    def _add_settings(self) -> None:
        given = self.sampling
        with gr.Accordion("Settings", open=False):
            self.system = gr.Textbox(label="System message")
            with gr.Row():
                self.settings = {
                    "temperature": gr.Slider(0, max(2, given.temperature), given.temperature, label="Temperature"),
                    "top_k": gr.Slider(0, max(200, given.top_k), given.top_k, step=1, label="Top-k"),
                    "top_p": gr.Slider(min(0.01, given.top_p), 1, given.top_p, label="Top-p"),
                    "max_new_tokens": gr.Number(
                        given.max_new_tokens or DEFAULT_NEW_TOKENS, label="Max new tokens", precision=0
                    ),
                }
                self.seed = gr.Textbox(label="Seed", placeholder="random")

    def _add_answers(self) -> None:
        names, self.pickers, self.answers, self.buttons = list(self.contenders), [], [], []
        with gr.Row():
            for side, name in zip("AB", (names[0], names[:2][-1]), strict=True):
                with gr.Column(min_width=280):
                    self.pickers.append(gr.Dropdown(names, value=name, label=f"Model {side}", filterable=False))
                    self.answers.append(gr.HTML(_EMPTY, elem_id=f"answer-{side}", padding=False))
                    self.buttons.append(gr.Button(f"{side} is better", interactive=False))
        self.status = gr.HTML(elem_id="status", padding=False)

    def _connect(self) -> None:
        shared = {self.system, self.seed, *self.settings.values(), *self.pickers}
        outputs = [self.duel, *self.answers, *self.buttons, self.status]
        quiet: dict = {"api_visibility": "private", "show_progress": "hidden"}
        starts: list[tuple[list, set]] = [
            (
                [self.write.click, *(own.submit for own in self.fields.values())],
                shared | {*self.fields.values(), self.guide},
            ),
            ([self.send.click, self.message.submit], shared | {self.message}),
        ]
        running = [
            gr.on(events, self._answer, inputs, outputs, concurrency_id="models", **quiet) for events, inputs in starts
        ]
        gr.on([own.click for own in self.stops], lambda: "Stopped.", None, self.status, cancels=running, **quiet)
        for side, button in enumerate(self.buttons):
            button.click(
                partial(self._vote, side),
                self.duel,
                [self.duel, *self.buttons, self.status],
                concurrency_id="votes",
                **quiet,
            )

    def _answer(self, given: dict) -> Iterator[list[object]]:
        yield [None, _EMPTY, _EMPTY, *_can_vote(False), ""]
        try:
            duel, shown = self._start(given), 0.0
            for _ in duel:
                if time.monotonic() - shown > _SECONDS_BETWEEN_UPDATES:
                    yield [None, *duel.as_html(), gr.skip(), gr.skip(), gr.skip()]
                    shown = time.monotonic()
        except SproutError as error:
            yield [None, _EMPTY, _EMPTY, *_can_vote(False), as_text(f"Error: {error}")]
        else:
            yield [duel, *duel.as_html(), *_can_vote(True), ""]

    def _start(self, given: dict) -> Comparison:
        text = given.get(self.message)
        if self.message not in given:
            text = story_instruction(**{name: given[box] or "" for name, box in self.fields.items()})
        if (seed := (given[self.seed] or "").strip()) and not seed.isdecimal():
            raise SproutError("the seed is a whole number, or empty")
        sampling = replace(self.sampling, **{name: given[own] for name, own in self.settings.items()})
        contenders = [self.contenders[given[picker]] for picker in self.pickers]
        system, guide = given[self.system] or "", given.get(self.guide, False)
        return Comparison.of(contenders, system, text or "", sampling, int(seed) if seed else None, guide)

    def _vote(self, side: int, duel: Comparison | None) -> list[object]:
        if duel is None:  # a second click
            return [gr.skip()] * 4
        chosen, rejected = duel.streams[side], duel.streams[1 - side]
        try:
            status = f"Saved vote {self.votes.add(duel.prompt, chosen.text, rejected.text)} to {self.votes.path}."
        except SproutError as error:
            return [duel, *_can_vote(True), as_text(f"Not saved: {error}.")]
        warning = "" if chosen.ended else " That answer was cut off, and training would teach it to stop there."
        return [None, *_can_vote(False), as_text(status + warning)]


def _can_vote(can: bool) -> list[dict]:
    return [gr.update(interactive=can) for _ in "AB"]
