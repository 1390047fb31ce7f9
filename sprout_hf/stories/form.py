"""The playground's form for a story."""

import gradio as gr
from gradio.components import Component

from sprout_hf.errors import SproutError
from sprout_hf.stories.guided import Required, required_by
from sprout_hf.stories.instructions import story_instruction, words_and_sentence
from sprout_hf.stories.layout import writes_stories
from sprout_hf.stories.scores import highlight
from sprout_hf.tasks.inference.models import LocalModel
from sprout_hf.tasks.pages.forms import PromptForm

_CSS = """
.answer .word { background: #f5c51888; font-weight: 600; }
.answer .sentence { background: #3b82f644; }
"""


class StoryForm(PromptForm):
    """Asks for a story by its words, features, sentence and summary, and marks the words and the sentence in it."""

    title = "Story"
    css = _CSS

    def suits(self, model: LocalModel) -> bool:
        return writes_stories(model.task, model.model.config)

    def add_fields(self) -> list[Component]:
        with gr.Row():
            words = gr.Textbox(label="Words", placeholder="cat, river, brave")
            features = gr.Textbox(label="Features", placeholder="Dialogue")
        with gr.Row():
            sentence = gr.Textbox(label="Sentence", placeholder="A sentence to include")
            summary = gr.Textbox(label="Summary", placeholder="What should happen")
        self._guide = gr.Checkbox(label="Guide the decoding to use the words and the sentence", container=False)
        self._boxes = {"words": words, "features": features, "sentence": sentence, "summary": summary}
        return [*self._boxes.values(), self._guide]

    def read(self, values: dict[Component, str | bool | None]) -> tuple[str, Required | None]:
        fields = {name: str(values[box] or "") for name, box in self._boxes.items()}
        if "," not in fields["words"]:
            fields["words"] = ", ".join(fields["words"].split())
        instruction = story_instruction(**fields)
        if not values[self._guide]:
            return instruction, None
        required = required_by(instruction)
        if not required:
            raise SproutError("the guide needs words or a sentence")
        return instruction, required

    def highlight(self, instruction: str, answer: str) -> list[tuple[str, str]]:
        return highlight(answer, *words_and_sentence(instruction))
