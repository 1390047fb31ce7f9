"""The tab that goes through a file's rows, and saves a decision on each."""

from collections.abc import Sequence
from functools import partial

import gradio as gr

from sprout_hf.data.corrections import correction_row
from sprout_hf.errors import SproutError
from sprout_hf.tasks.definition.task import Task
from sprout_hf.tasks.pages.editor import QUIET, Editor, escape, notice, with_added_labels
from sprout_hf.tasks.pages.files import KEPT, AlreadyDecided, Corrections, Decision, prompt_key
from sprout_hf.tasks.pages.ranking import ReviewRow
from sprout_hf.tokenization.rows import Row, message

# E goes into the editor, and Escape leaves it. Any other key presses the button `review-KEY`, outside a box.
# After a press, the buttons are busy until the next row has been on screen for as long as a person takes to react. A
# press before that cannot be meant for the new row, and the old one is decided, so it is refused with a message that
# stays until the next press that counts.
KEYS_SCRIPT = """<script>
document.addEventListener("keydown", (event) => {
  if (event.repeat && event.key === "Enter" && event.target.closest("#review-buttons")) event.preventDefault();
  if (event.key === "Escape") return event.target.closest(".editor") && event.target.blur();
  const isTyping = event.target.matches("input, textarea") || event.ctrlKey || event.metaKey || event.altKey;
  if (isTyping || event.repeat || !document.getElementById("review-buttons")?.offsetParent) return;
  if (event.key.toLowerCase() !== "e") return document.getElementById(`review-${event.key.toLowerCase()}`)?.click();
  event.preventDefault();
  const box = [...document.querySelectorAll(".editor :is(input, textarea)")].find((own) => own.offsetParent);
  box?.focus();
  box?.select();
});

document.addEventListener("click", (event) => {
  const buttons = event.target.closest("button")?.closest("#review-buttons");
  if (!buttons) return;
  const isDoubleClick = event.detail > 1 && event.target.id !== "review-b";
  const isEarly = buttons.getAttribute("aria-busy") === "true" || isDoubleClick;
  document.getElementById("review-early").hidden = !isEarly;
  if (isEarly) event.stopPropagation();
  else buttons.setAttribute("aria-busy", "true");
}, { capture: true });

function freeReviewButtons() {
  const reactionMilliseconds = 250;
  const row = document.getElementById("review-row");
  if (row?.getBoundingClientRect().top < 0) row.scrollIntoView();
  const free = () => document.getElementById("review-buttons")?.setAttribute("aria-busy", "false");
  requestAnimationFrame(() => setTimeout(free, reactionMilliseconds));
}
</script>"""
_EARLY = (
    '<p id="review-early" class="notice" role="status" hidden>'
    "A key or click came before you could see the next row, so it did not count.</p>"
)
_BUTTONS = {"a": "Accept (A)", "k": "Keep the file's answer (K)", "s": "Skip (S)", "b": "Back (B)"}
_WITHDRAW = "Withdraw and skip (S)"
_AGAIN = "Go through the skipped rows (S)"
_QUOTED_CHARS = 40


class ReviewTab:
    """The tab's widgets and their event handlers. The place is kept in the page, so it outlasts the server."""

    def __init__(
        self, rows: Sequence[ReviewRow], model: str, task: Task, corrections: Corrections, blocks: gr.Blocks
    ) -> None:
        self.rows, self.model, self.task, self.corrections = rows, model, task, corrections
        self._keys = [prompt_key(correction_row(row.prompt.row(), {}, None, model)) for row in rows]
        self.shown, self.place = gr.HTML(elem_id="review-row", padding=False), gr.JSON(visible=False)
        self.editor = Editor([task])
        with gr.Row(elem_id="review-buttons"):
            self.buttons = {
                key: gr.Button(
                    label,
                    variant="primary" if key == "a" else "secondary",
                    interactive=False,
                    elem_id=f"review-{key}",
                    min_width=140,
                )
                for key, label in _BUTTONS.items()
            }
        gr.HTML("<small>E edits the answer, and Escape leaves the editor.</small>", padding=False)
        self.status = gr.HTML(elem_id="review-status", padding=False)
        gr.HTML(_EARLY, padding=False)
        inputs: set[gr.blocks.Block] = {self.place, *self.editor.widgets}
        outputs = [self.shown, self.place, self.status, *self.editor.widgets, *self.buttons.values()]
        for key, button in self.buttons.items():
            # By default, Gradio drops a click in silence while it takes the last one to be under way.
            pressed = button.click(partial(self._press, key), inputs, outputs, trigger_mode="multiple", **QUIET)
            pressed.then(None, js="() => freeReviewButtons()", **QUIET)
        blocks.load(self._open, None, outputs, **QUIET)

    def _open(self) -> dict:
        try:
            return self._view_next(0)
        except SproutError as error:
            return {self.status: notice(f"{error}.")}

    def _view_next(self, start: int, status: str = "") -> dict:
        """Show the first row from `start` on that has no decision, or else the first that was skipped."""
        decisions = self.corrections.decisions()
        later = [number for number in range(start, len(self.rows)) if not _answer_of(decisions.get(self._keys[number]))]
        undecided = [number for number in later if self._keys[number] not in decisions]
        return self._view(next(iter(undecided or later), len(self.rows)), decisions, status)

    def _view(self, number: int, decisions: dict[str, Decision], status: str = "") -> dict:
        row, key = (self.rows[number], self._keys[number]) if number < len(self.rows) else (None, "")
        decision = decisions.get(key)
        answer = _answer_of(decision)
        reviewed = sum(bool(_answer_of(decisions.get(own))) for own in self._keys)
        skipped = sum(own in decisions for own in self._keys) - reviewed
        if row:
            suggestion, body = answer or row.prediction, _as_html(row) + _decision_as_html(decision)
        else:
            advice = f"Add {self.corrections.path} to the --dataset_name of sprout sft."
            suggestion, body = (
                None,
                escape(advice if reviewed else "No answer is saved yet, so there is nothing to train on."),
            )
        done = f"{reviewed:,} of {len(self.rows):,} rows reviewed" + (f", and {skipped:,} skipped." if skipped else ".")
        skip_label = _WITHDRAW if answer else _BUTTONS["s"]
        place = {"number": number, "key": key, "suggestion": suggestion, "decided": bool(decision), "answer": answer}
        return self.editor.show(self._task_so_far(), suggestion) | {
            self.shown: f"<p><small>{done}</small></p>{body}",
            self.place: place,
            self.status: notice(status),
            self.buttons["a"]: gr.update(interactive=bool(row)),
            self.buttons["k"]: gr.update(interactive=bool(row and row.answer)),
            self.buttons["s"]: gr.update(interactive=bool(row or skipped), value=skip_label if row else _AGAIN),
            self.buttons["b"]: gr.update(interactive=number > 0),
        }

    def _task_so_far(self) -> Task:
        return with_added_labels(self.task, self.corrections.answers())

    def _press(self, button: str, values: dict) -> dict:
        number, key = values[self.place]["number"], values[self.place]["key"]
        try:
            if button == "b":
                return self._view(min(number, len(self.rows)) - 1, self.corrections.decisions())
            if button == "s" and not key:  # the end, where this button offers the skipped rows
                return self._view_next(0)
            if key not in self._keys[number : number + 1]:
                return self._view_next(0, "Not saved: the server was restarted with other rows.")
            status = self._decide(button, self.rows[number], values)
            return self._view_next(number + 1, status)
        except AlreadyDecided as error:
            return self._view(number, self.corrections.decisions(), f"Not saved: {error}.")
        except SproutError as error:
            return {self.status: notice(f"Not saved: {error}.")}

    def _decide(self, button: str, row: ReviewRow, values: dict) -> str:
        """Save the decision on `row`, and return the message that says so."""
        place = values[self.place]
        if button == "a":
            answer: str | None = self.editor.read(self._task_so_far(), place["suggestion"], values)
        else:
            answer = row.answer if button == "k" else None
        if answer == row.prediction and not row.ended:
            raise SproutError("the model's answer was cut off; finish it first")
        shown = Decision(place["answer"]) if place["decided"] else None
        self.corrections.decide(self._correction(row, answer), shown)
        name = _quoted(row.prompt.instruction)
        if answer:
            return f"Saved {_quoted(answer)} for {name} to {self.corrections.path}."
        return f"Skipped {name}, and withdrew {_quoted(place['answer'])}." if place["answer"] else f"Skipped {name}."

    def _correction(self, row: ReviewRow, answer: str | None) -> Row:
        cells: Row = {"expected": row.answer, "predicted": row.prediction}
        # The file's answer may have reasoning or more turns, which a correction with only its text would replace.
        if answer and answer == row.answer and row.prompt.answer != [message("assistant", answer)]:
            return correction_row(row.prompt.row(), cells | {KEPT: True}, None, self.model)
        return correction_row(row.prompt.row(), cells, answer, self.model)


def _answer_of(decision: Decision | None) -> str | None:
    return decision.answer if decision else None


def _quoted(text: str) -> str:
    return f"“{text[:_QUOTED_CHARS]}{'…' if len(text) > _QUOTED_CHARS else ''}”"


def _decision_as_html(decision: Decision | None) -> str:
    if decision is None:
        return ""
    said = f"You decided on: <b>{escape(decision.answer)}</b>" if decision.answer else "You skipped this row."
    return f'<div class="turn decision">{said}</div>'


def _as_html(row: ReviewRow) -> str:
    said = {
        "The file says": row.answer,
        f"The model says, with probability {row.probability:.2f}": row.prediction,
        "A classifier that has not seen this row says": row.second_opinion,
    }
    turns = "\n\n".join(turn["content"] for turn in row.prompt.messages if turn["role"] != "system")
    items = "".join(f"<div><small>{who}</small><p>{escape(text)}</p></div>" for who, text in said.items() if text)
    return f'<div class="turn user">{escape(turns)}</div><div class="opinions">{items}</div>'
