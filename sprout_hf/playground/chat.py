"""The tab in which models answer side by side, and their answers are voted on or corrected."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import gradio as gr

from sprout_hf.data.answers import strip_reasoning
from sprout_hf.data.records import UnusableRecord
from sprout_hf.data.stories import highlight, story_instruction, words_and_sentence
from sprout_hf.data.task import Task
from sprout_hf.errors import SproutError, as_sprout_error
from sprout_hf.inference.models import LocalModel
from sprout_hf.inference.prompts import Prompt
from sprout_hf.playground.conversation import Contender, Conversation, Exchange
from sprout_hf.playground.editor import QUIET, Editor, escape, notice
from sprout_hf.playground.files import Corrections, Votes

_SECONDS_BETWEEN_UPDATES = 0.1
_SETTINGS: dict[str, tuple[str, type]] = {
    "temperature": ("Temperature", float),
    "top_k": ("Top-k", int),
    "top_p": ("Top-p", float),
    "max_new_tokens": ("Max new tokens", int),
    "seed": ("Seed", int),
}
_RESTARTED = "Not saved: the server was restarted since that answer. Ask again."


class ChatTab:
    """The tab's widgets and their event handlers."""

    def __init__(self, contenders: Sequence[Contender], votes: Votes, corrections: Corrections, system: str) -> None:
        self.contenders = {contender.name: contender for contender in contenders}
        self.votes, self.corrections = votes, corrections
        self.conversation = gr.State(Conversation())
        self._add_answers()
        self._add_prompt()
        with gr.Accordion("Settings", open=False):
            self.system = gr.Textbox(system, label="System message")
            with gr.Row():
                self.settings = {
                    name: gr.Textbox(label=label, placeholder="random" if name == "seed" else "each model's own")
                    for name, (label, _) in _SETTINGS.items()
                }
        self.status = gr.HTML(elem_id="status", padding=False)
        self._connect()

    def _add_answers(self) -> None:
        names = list(self.contenders)
        with gr.Row(visible=len(names) > 1):
            sides = {"A": names[0], "B": names[:2][-1]}
            self.pickers = [
                gr.Dropdown(names, value=name, label=f"Model {side}", filterable=False) for side, name in sides.items()
            ]
        self.transcript = gr.HTML(elem_id="transcript", padding=False)
        self.columns, self.answers, self.voters, self.correctors = [], [], [], []
        with gr.Row():
            for side in "AB":
                with gr.Column(min_width=280, visible=False) as column:
                    self.columns.append(column)
                    self.answers.append(gr.HTML(elem_id=f"answer-{side}", padding=False))
                    with gr.Row():
                        self.voters.append(gr.Button(f"{side} is better", min_width=100))
                        self.correctors.append(gr.Button("Correct it", min_width=100))
        self.editor = Editor(contender.model.task for contender in self.contenders.values())
        self.save = gr.Button("Save the correction", variant="primary", visible=False)

    def _add_prompt(self) -> None:
        writes_stories = any(_writes_stories(contender.model) for contender in self.contenders.values())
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
                self.message = gr.Textbox(label="Your message", max_lines=12)
                with gr.Row():
                    self.send = gr.Button("Send", variant="primary", min_width=100)
                    self.stops.append(gr.Button("Stop", min_width=100))
                    self.new = gr.Button("New chat", min_width=100)

    def _connect(self) -> None:
        shared = {self.conversation, self.system, *self.settings.values(), *self.pickers}
        outputs = [self.transcript, *self.columns, *self.answers, *self.voters, *self.correctors, self.status]
        outputs += [*self.editor.widgets, self.save, self.message]
        story = [self.write.click, *(box.submit for box in self.fields.values())]
        # A new request does not wait for the one before, but ends it.
        at_once = {"trigger_mode": "multiple", "concurrency_limit": None, **QUIET}
        gr.on(story, self._answer, shared | {*self.fields.values(), self.guide}, outputs, **at_once)
        gr.on([self.send.click, self.message.submit], self._answer, shared | {self.message}, outputs, **at_once)
        gr.on([stop.click for stop in self.stops], Conversation.stop, self.conversation, None, **QUIET)
        self.new.click(self._restart, self.conversation, outputs, **QUIET)
        self.save.click(self._save, {self.conversation, *self.editor.widgets}, outputs, **QUIET)
        for side in (0, 1):
            self.voters[side].click(
                partial(self._vote, side), self.conversation, outputs, concurrency_id="votes", **QUIET
            )
            self.correctors[side].click(partial(self._edit, side), self.conversation, outputs, **QUIET)

    def _view(self, conversation: Conversation) -> dict:
        """Return the updates that show the whole state of `conversation`."""
        exchange = conversation.exchange
        turns = [*conversation.turns, *(exchange.prompt[-1:] if exchange else ())]
        body = "".join(f'<div class="turn {turn["role"]}">{escape(turn["content"])}</div>' for turn in turns)
        view: dict = {
            self.status: notice(conversation.status),
            self.transcript: f'<div class="turns"><div>{body}</div></div>',
        }
        view |= {column: gr.update(visible=False) for column in self.columns}
        view |= self.editor.show(Task(), None) | {self.save: gr.update(visible=False)}
        if not exchange:
            return view
        for side in range(len(exchange.streams)):
            can_vote = not (exchange.is_running or exchange.has_vote)
            view |= {self.columns[side]: gr.update(visible=True), self.answers[side]: _as_html(exchange, side)}
            view[self.voters[side]] = gr.update(interactive=can_vote, visible=len(exchange.streams) > 1)
            view[self.correctors[side]] = gr.update(interactive=not exchange.is_running)
        return view

    def _answer(self, values: dict) -> Iterator[dict]:
        conversation = values[self.conversation]
        try:
            exchange, last_update = self._ask(conversation, values), time.monotonic()
        except (SproutError, UnusableRecord) as error:
            yield {self.status: notice(f"Error: {getattr(error, 'cause', error)}")}
            return
        yield self._view(conversation) | ({self.message: ""} if self.message in values else {})
        try:
            for _ in exchange:
                if time.monotonic() - last_update > _SECONDS_BETWEEN_UPDATES and exchange.is_running:
                    yield {self.answers[side]: _as_html(exchange, side) for side in range(len(exchange.streams))}
                    last_update = time.monotonic()
        except SproutError as error:
            exchange.is_running, conversation.status = False, f"Error: {error}"
        yield self._view(conversation) if conversation.exchange is exchange else {self.status: gr.skip()}

    def _ask(self, conversation: Conversation, values: dict) -> Exchange:
        text, is_story = values.get(self.message) or "", self.message not in values
        if is_story:
            fields = {name: values[box] or "" for name, box in self.fields.items()}
            words = fields["words"] if "," in fields["words"] else ", ".join(fields["words"].split())
            text = story_instruction(**fields | {"words": words})
        given: dict = {}
        for name, (label, kind) in _SETTINGS.items():
            with as_sprout_error(f"{label} must be {'a whole' if kind is int else 'a'} number"):
                given |= {name: kind(typed)} if (typed := (values[self.settings[name]] or "").strip()) else {}
        seed, chosen = given.pop("seed", None), [self.contenders[values[picker]] for picker in self.pickers]
        authors = [replace(author, sampling=replace(author.sampling, **given)) for author in chosen]
        return conversation.ask(authors, values[self.system] or "", text, seed, values.get(self.guide, False), is_story)

    def _restart(self, conversation: Conversation) -> dict:
        conversation.restart()
        return self._view(conversation)

    def _vote(self, side: int, conversation: Conversation) -> dict:
        if not (exchange := conversation.exchange):
            return {self.status: notice(_RESTARTED)}
        try:
            if not (exchange.has_vote or exchange.is_running):  # a double click votes once
                chosen, rejected = exchange.streams[side], exchange.streams[1 - side]
                if not chosen.ended:
                    raise SproutError("that answer was cut off, and training would teach the model to stop there")
                count = self.votes.add(exchange.prompt, chosen.text, rejected.text)
                exchange.has_vote, exchange.preferred = True, chosen.text
                conversation.status = f"Saved vote {count} to {self.votes.path}."
        except SproutError as error:
            conversation.status = f"Not saved: {error}."
        return self._view(conversation)

    def _edit(self, side: int, conversation: Conversation) -> dict:
        if not (exchange := conversation.exchange):
            return {self.status: notice(_RESTARTED)}
        exchange.edited_side, shown = side, strip_reasoning(exchange.streams[side].text)
        return self.editor.show(exchange.authors[side].model.task, shown) | {self.save: gr.update(visible=True)}

    def _save(self, values: dict) -> dict:
        conversation = values[self.conversation]
        if not (exchange := conversation.exchange) or exchange.edited_side is None:
            return {self.status: notice(_RESTARTED)}
        author, stream = exchange.authors[exchange.edited_side], exchange.streams[exchange.edited_side]
        try:
            answer = self.editor.read(author.model.task, shown := strip_reasoning(stream.text), values)
            if answer == shown and not stream.ended:
                raise SproutError("that answer was cut off; finish it first")
            # Nobody has vouched for the earlier answers, so they are not trained on.
            turns = [turn | {"weight": 0} if turn["role"] == "assistant" else turn for turn in exchange.prompt]
            request = author.model.with_defaults(Prompt(turns)).row()
            count = self.corrections.add(request, {"predicted": shown}, answer, author.name)
        except SproutError as error:
            return {self.status: notice(f"Not saved: {error}.")}
        exchange.preferred, conversation.status = answer, f"Saved correction {count} to {self.corrections.path}."
        return self._view(conversation)


def _as_html(exchange: Exchange, side: int) -> str:
    """Render an answer under its author's name, with the requested words and sentence highlighted."""
    stream = exchange.streams[side]
    pieces = highlight(stream.text, *words_and_sentence(exchange.prompt[-1]["content"]))
    body = "".join(f'<mark class="{kind}">{escape(text)}</mark>' if kind else escape(text) for kind, text in pieces)
    state = "writing…" if exchange.is_running else "" if stream.ended else f"cut off after {stream.length} tokens"
    heading = escape(", ".join(filter(None, [exchange.authors[side].name, state])))
    return f'<small class="author">{heading}</small><div class="answer">{body}</div>'


def _writes_stories(local: LocalModel) -> bool:
    return bool(local.task.request) or (local.task == Task() and local.model.config.model_type == "sprout")
