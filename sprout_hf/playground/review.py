"""The tab that goes through a file's rows, and saves a decision on each."""

from collections.abc import Sequence
from functools import partial

import gradio as gr

from sprout_hf.data.corrections import CORRECTED, correction_row
from sprout_hf.data.formats import TEMPLATE_COLUMNS, message
from sprout_hf.data.records import Row, as_text
from sprout_hf.data.task import Task
from sprout_hf.errors import SproutError
from sprout_hf.playground.editor import QUIET, Editor, escape, notice
from sprout_hf.playground.files import Corrections
from sprout_hf.playground.ranking import ReviewRow

# Each key presses the button `review-KEY`, unless the user is typing.
KEYS_SCRIPT = """<script>
document.addEventListener("keydown", (event) => {
  const button = document.getElementById(`review-${event.key.toLowerCase()}`);
  const isBusy = event.target.matches("input, textarea") || event.ctrlKey || event.metaKey || event.altKey;
  if (button?.offsetParent && !isBusy && !event.repeat) button.click();
});
</script>"""
_BUTTONS = {"a": "Accept (A)", "k": "Keep the file's answer (K)", "s": "Skip (S)", "b": "Back (B)"}


def _key_of(correction: Row) -> str:
    return as_text([correction.get(name) for name in ("prompt", "system", *TEMPLATE_COLUMNS)])


class ReviewTab:
    """The tab's widgets and their event handlers. The place is kept in the page, so it outlasts the server."""

    def __init__(
        self, rows: Sequence[ReviewRow], model: str, task: Task, corrections: Corrections, blocks: gr.Blocks
    ) -> None:
        self.rows, self.model, self.task, self.corrections = rows, model, task, corrections
        self._keys = [_key_of(correction_row(row.prompt.row(), {}, None, model)) for row in rows]
        self.shown, self.place = gr.HTML(elem_id="review-row", padding=False), gr.JSON(visible=False)
        self.editor = Editor([task])
        with gr.Row():
            self.buttons = {
                key: gr.Button(
                    label, variant="primary" if key == "a" else "secondary", elem_id=f"review-{key}", min_width=140
                )
                for key, label in _BUTTONS.items()
            }
        self.status = gr.HTML(elem_id="review-status", padding=False)
        outputs = [self.shown, self.place, self.status, *self.editor.widgets, *self.buttons.values()]
        for key, button in self.buttons.items():
            button.click(partial(self._decide, key), {self.place, *self.editor.widgets}, outputs, **QUIET)
        blocks.load(lambda: self._view(self._next_open(0)), None, outputs, **QUIET)

    def _decisions(self) -> dict[str, str | None]:
        return {_key_of(row): row[CORRECTED] for row in self.corrections.rows}

    def _next_open(self, start: int) -> int:
        decided = self._decisions()
        return next((n for n in range(start, len(self.rows)) if self._keys[n] not in decided), len(self.rows))

    def _view(self, number: int, status: str = "") -> dict:
        row, decided = self.rows[number] if number < len(self.rows) else None, self._decisions()
        done = f"{sum(key in decided for key in self._keys):,} of {len(self.rows):,} rows reviewed."
        usable = {"a": bool(row), "k": bool(row and row.answer), "s": bool(row), "b": number > 0}
        updates: dict = {self.buttons[key]: gr.update(interactive=is_usable) for key, is_usable in usable.items()}
        suggestion = (decided.get(self._keys[number]) or row.prediction) if row else None
        place = {"number": number, "key": row and self._keys[number], "suggestion": suggestion}
        body = _as_html(row) if row else escape(f"Add {self.corrections.path} to the --dataset_name of sprout sft.")
        updates |= {self.shown: f"<p><small>{done}</small></p>{body}", self.place: place, self.status: notice(status)}
        return updates | self.editor.show(self.task, suggestion)

    def _decide(self, key: str, values: dict) -> dict:
        number, suggestion, shown_key = (values[self.place][name] for name in ("number", "suggestion", "key"))
        if key == "b":
            return self._view(min(number, len(self.rows)) - 1)
        if shown_key not in self._keys[number : number + 1]:
            return self._view(self._next_open(0), "Not saved: the server was restarted with other rows.")
        row, earlier = self.rows[number], self._decisions().get(shown_key)
        try:
            answer = (
                self.editor.read(self.task, suggestion, values) if key == "a" else row.answer if key == "k" else None
            )
            if answer == row.prediction and not row.ended:
                raise SproutError("the model's answer was cut off; finish it first")
            # The file's answer may have reasoning or more turns, which a correction with only its text would replace.
            if answer and answer == row.answer and not earlier and row.prompt.answer != [message("assistant", answer)]:
                answer = None
            if answer or not earlier:  # a skip leaves an earlier decision as it is
                shown = {"expected": row.answer, "predicted": row.prediction}
                self.corrections.add(row.prompt.row(), shown, answer, self.model)
        except SproutError as error:
            return {self.status: notice(f"Not saved: {error}.")}
        return self._view(
            self._next_open(number + 1), "Skipped." if key == "s" else f"Saved to {self.corrections.path}."
        )


def _as_html(row: ReviewRow) -> str:
    said = {
        "The file says": row.answer,
        f"The model says, with probability {row.probability:.2f}": row.prediction,
        "A classifier that has not seen this row says": row.second_opinion,
    }
    turns = "\n\n".join(turn["content"] for turn in row.prompt.messages if turn["role"] != "system")
    items = "".join(f"<div><small>{who}</small><p>{escape(text)}</p></div>" for who, text in said.items() if text)
    return f'<div class="turn user">{escape(turns)}</div><div class="opinions">{items}</div>'
