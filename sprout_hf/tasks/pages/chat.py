"""The tab in which models answer side by side, and their answers are voted on or corrected."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import gradio as gr

from sprout_hf.errors import SproutError, as_sprout_error
from sprout_hf.tasks.definition.task import Task
from sprout_hf.tasks.inference.prompts import Prompt
from sprout_hf.tasks.pages.conversation import Contender, Contest, Conversation
from sprout_hf.tasks.pages.editor import QUIET, Editor, escape, notice, with_added_labels
from sprout_hf.tasks.pages.files import Corrections, Votes
from sprout_hf.tasks.pages.forms import PromptForm
from sprout_hf.tokenization.rows import UnusableRecord, strip_reasoning

_SECONDS_BETWEEN_UPDATES = 0.1
_SETTINGS: dict[str, tuple[str, type]] = {
    "temperature": ("Temperature", float),
    "top_k": ("Top-k", int),
    "top_p": ("Top-p", float),
    "max_new_tokens": ("Max new tokens", int),
    "seed": ("Seed", int),
}
_RESTARTED = "Not saved: the server was restarted since that answer. Ask again."
_SHOW_THE_EDITOR = "() => setTimeout(() => document.getElementById('save')?.scrollIntoView({ block: 'nearest' }), 100)"

# The second click of a double-click would send the message again, before the server has emptied its box.
CLICKS_SCRIPT = """<script>
document.addEventListener("click", (event) => {
  if (event.detail > 1 && event.target.closest("button.ask")) event.stopPropagation();
}, { capture: true });
</script>"""


class ChatTab:
    """The tab's widgets and their event handlers."""

    def __init__(
        self,
        contenders: Sequence[Contender],
        votes: Votes,
        corrections: Corrections,
        system: str,
        form: PromptForm | None,
    ) -> None:
        self.contenders = {contender.name: contender for contender in contenders}
        self.votes, self.corrections, self.form = votes, corrections, form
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
        self.editor = Editor([contender.model.task for contender in self.contenders.values()])
        self.save = gr.Button("Save the correction", variant="primary", visible=False, elem_id="save")

    def _add_prompt(self) -> None:
        models = [contender.model for contender in self.contenders.values()]
        shows_form = self.form is not None and any(map(self.form.suits, models))
        self.stops: list[gr.Button] = []
        with gr.Tabs(selected="form" if shows_form else "message"):
            if self.form:
                with gr.Tab(self.form.title, id="form", visible=shows_form):
                    self.form_fields = self.form.add_fields()
                    with gr.Row():
                        self.write = gr.Button("Write", variant="primary", min_width=100, elem_classes="ask")
                        self.stops.append(gr.Button("Stop", min_width=100))
            with gr.Tab("Message", id="message"):
                self.message = gr.Textbox(label="Your message", max_lines=12)
                with gr.Row():
                    self.send = gr.Button("Send", variant="primary", min_width=100, elem_classes="ask")
                    self.stops.append(gr.Button("Stop", min_width=100))
                    self.new = gr.Button("New chat", min_width=100)

    def _connect(self) -> None:
        shared = {self.conversation, self.system, *self.settings.values(), *self.pickers}
        outputs = [self.transcript, *self.columns, *self.answers, *self.voters, *self.correctors, self.status]
        outputs += [*self.editor.widgets, self.save, self.message]
        # A new request does not wait for the one before, but ends it.
        at_once = {"trigger_mode": "multiple", "concurrency_limit": None, **QUIET}
        if self.form:
            triggers = [self.write.click, *(box.submit for box in self.form_fields if isinstance(box, gr.Textbox))]
            gr.on(triggers, self._answer, shared | set(self.form_fields), outputs, **at_once)
        gr.on([self.send.click, self.message.submit], self._answer, shared | {self.message}, outputs, **at_once)
        gr.on([stop.click for stop in self.stops], Conversation.stop, self.conversation, None, **QUIET)
        self.new.click(self._restart, self.conversation, outputs, **QUIET)
        self.save.click(self._save, {self.conversation, *self.editor.widgets}, outputs, **QUIET)
        for side in (0, 1):
            self.voters[side].click(
                partial(self._vote, side), self.conversation, outputs, concurrency_id="votes", **QUIET
            )
            opened = self.correctors[side].click(partial(self._edit, side), self.conversation, outputs, **QUIET)
            opened.then(None, js=_SHOW_THE_EDITOR, **QUIET)

    def _view(self, conversation: Conversation) -> dict:
        """Return the updates that show the whole state of `conversation`."""
        contest = conversation.contest
        turns = [*conversation.turns, *(contest.prompt[-1:] if contest else ())]
        body = "".join(f'<div class="turn {turn["role"]}">{escape(turn["content"])}</div>' for turn in turns)
        view: dict = {
            self.status: notice(conversation.status),
            self.transcript: f'<div class="turns"><div>{body}</div></div>',
        }
        view |= {column: gr.update(visible=False) for column in self.columns}
        view |= self.editor.show(Task(), None) | {self.save: gr.update(visible=False)}
        if not contest:
            return view
        for side in range(len(contest.streams)):
            can_vote = not contest.is_running and contest.winner is None
            view |= {self.columns[side]: gr.update(visible=True), self.answers[side]: self._as_html(contest, side)}
            view[self.voters[side]] = gr.update(interactive=can_vote, visible=len(contest.streams) > 1)
            view[self.correctors[side]] = gr.update(interactive=not contest.is_running)
        return view

    def _answer(self, values: dict) -> Iterator[dict]:
        conversation = values[self.conversation]
        try:
            contest, last_update = self._ask(conversation, values), time.monotonic()
        except (SproutError, UnusableRecord) as error:
            yield {self.status: notice(f"Error: {getattr(error, 'cause', error)}")}
            return
        yield self._view(conversation) | ({self.message: ""} if self.message in values else {})
        try:
            for _ in contest:
                if time.monotonic() - last_update > _SECONDS_BETWEEN_UPDATES and contest.is_running:
                    yield {self.answers[side]: self._as_html(contest, side) for side in range(len(contest.streams))}
                    last_update = time.monotonic()
        except SproutError as error:
            contest.is_running, conversation.status = False, f"Error: {error}"
        yield self._view(conversation) if conversation.contest is contest else {self.status: gr.skip()}

    def _ask(self, conversation: Conversation, values: dict) -> Contest:
        given = self._read_settings(values)
        seed = given.pop("seed", None)
        chosen = [self.contenders[values[picker]] for picker in self.pickers]
        authors = [replace(author, sampling=replace(author.sampling, **given)) for author in chosen]
        system = values[self.system] or ""
        if self.form and self.message not in values:
            text, guidance = self.form.read(values)
            return conversation.ask(authors, system, text, seed, guidance, alone=True)
        return conversation.ask(authors, system, values[self.message] or "", seed, guidance=None, alone=False)

    def _read_settings(self, values: dict) -> dict:
        """Return the settings whose boxes are filled in."""
        given = {}
        for name, (label, kind) in _SETTINGS.items():
            typed = (values[self.settings[name]] or "").strip()
            if typed:
                with as_sprout_error(f"{label} must be {'a whole' if kind is int else 'a'} number"):
                    given[name] = kind(typed)
        return given

    def _restart(self, conversation: Conversation) -> dict:
        conversation.restart()
        return self._view(conversation)

    def _vote(self, side: int, conversation: Conversation) -> dict:
        contest = conversation.contest
        if not contest:
            return {self.status: notice(_RESTARTED)}
        try:
            if contest.winner is None and not contest.is_running:  # a double click votes once
                chosen, rejected = contest.streams[side], contest.streams[1 - side]
                if not chosen.ended:
                    raise SproutError("that answer was cut off, and training would teach the model to stop there")
                count = self.votes.add(contest.prompt, chosen.text, rejected.text)
                contest.winner, contest.preferred = side, contest.corrections.get(side, chosen.text)
                conversation.status = f"Saved vote {count} to {self.votes.path}."
        except SproutError as error:
            conversation.status = f"Not saved: {error}."
        return self._view(conversation)

    def _edit(self, side: int, conversation: Conversation) -> dict:
        contest = conversation.contest
        if not contest:
            return {self.status: notice(_RESTARTED)}
        contest.edited_side, shown = side, contest.corrections.get(side) or strip_reasoning(contest.streams[side].text)
        return self.editor.show(self._task_of(contest.authors[side]), shown) | {self.save: gr.update(visible=True)}

    def _task_of(self, author: Contender) -> Task:
        return with_added_labels(author.model.task, self.corrections.answers())

    def _save(self, values: dict) -> dict:
        conversation = values[self.conversation]
        contest = conversation.contest
        if not contest or contest.edited_side is None:
            return {self.status: notice(_RESTARTED)}
        author, stream = contest.authors[contest.edited_side], contest.streams[contest.edited_side]
        shown = strip_reasoning(stream.text)
        try:
            answer = self.editor.read(
                self._task_of(author), contest.corrections.get(contest.edited_side, shown), values
            )
            if answer == shown and not stream.ended:
                raise SproutError("that answer was cut off; finish it first")
            # Nobody has vouched for the earlier answers, so they are not trained on.
            turns = [turn | {"weight": 0} if turn["role"] == "assistant" else turn for turn in contest.prompt]
            request = author.model.with_defaults(Prompt(turns)).row()
            count = self.corrections.add(request, {"predicted": shown}, answer, author.name)
        except SproutError as error:
            return {self.status: notice(f"Not saved: {error}.")}
        contest.corrections[contest.edited_side] = answer
        contest.preferred, conversation.status = answer, f"Saved correction {count} to {self.corrections.path}."
        return self._view(conversation)

    def _as_html(self, contest: Contest, side: int) -> str:
        """Render an answer under its author's name, with whatever the form highlights in it."""
        stream = contest.streams[side]
        answer = contest.corrections.get(side, stream.text)
        pieces = self.form.highlight(contest.prompt[-1]["content"], answer) if self.form else [("", answer)]
        body = "".join(f'<mark class="{kind}">{escape(text)}</mark>' if kind else escape(text) for kind, text in pieces)
        heading = contest.authors[side].name
        if contest.is_running:
            heading += ", writing…"
        elif side in contest.corrections:
            heading += ", as you corrected it"
        elif not stream.ended:
            heading += f", cut off after {stream.length} tokens"
        won = side == contest.winner
        heading += ", the better answer" * won
        return f'<small class="author">{escape(heading)}</small><div class="answer{" winner" * won}">{body}</div>'
