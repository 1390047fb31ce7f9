"""The flags of `sprout sft` that apply to a one-turn task with labels, tags, JSON or tool calls."""

from dataclasses import KW_ONLY, dataclass

from sprout_hf.utils.options import Resolvable, option


@dataclass
class TaskTrainingOptions(Resolvable):
    """Each switch is on by default where it is known to help. `true` asks for it elsewhere too."""

    _: KW_ONLY
    answer_tokens: bool | None = option(
        None, "Give each label, key and tool of the answers a token. A LoRA adapter is then saved merged."
    )
    omit_tools: bool | None = option(None, "Leave the tools out of the prompt, if every row has the same ones.")
    swap_values: bool | None = option(None, "In each epoch, swap the values that answers copy between the rows.")
    join_rows: bool | None = option(None, "In each epoch, join half of the rows of tags with another row.")
    soft_labels: bool | None = option(None, "Also teach the labels by the probabilities of a quick classifier.")
    embedding_model: str | None = option(
        "sentence-transformers/all-MiniLM-L6-v2",
        "The sentence embeddings that this classifier may use in place of TF-IDF, or none. "
        "The default is used only with a model from the Hub.",
    )

    disable_thinking: bool | None = option(None, "Turn the chat template's thinking mode off, if no answer reasons.")
    earlier_rows: int | None = option(
        None,
        "How many rows of the runs that this one continues to mix in. By default as many as are new, and at least 200.",
    )

    is_in_run = False  # each option needs a `Run`, which changes how the trainer trains, and saves the task
