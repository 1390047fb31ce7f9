"""What the chat needs of a form, which is a second way to write a prompt."""

from typing import Protocol

from gradio.components import Component

from sprout_hf.tasks.inference.models import LocalModel
from sprout_hf.tasks.inference.prompts import Guidance


class PromptForm(Protocol):
    """A tab beside the message box, whose fields make a prompt. That prompt is answered without the earlier turns."""

    title: str
    css: str  # styles the classes that `highlight` gives

    def suits(self, model: LocalModel) -> bool:
        """Return whether the model takes such prompts. If any model does, the page opens on the form."""

    def add_fields(self) -> list[Component]:
        """Add the widgets to the page that is being built, and return them."""

    def read(self, values: dict[Component, str | bool | None]) -> tuple[str, Guidance | None]:
        """Return the user's message for the `values` of those widgets, and any guidance for its answers."""

    def highlight(self, instruction: str, answer: str) -> list[tuple[str, str]]:
        """Split an answer to any message into (CSS class, text) pieces. The class of plain text is ""."""
