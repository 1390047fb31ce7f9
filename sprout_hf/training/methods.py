"""The one table of training methods, from which the commands, their help and the Python calls all take theirs.

It names each class in a string, so that the help appears at once and a run imports only its own method.
"""

from dataclasses import dataclass
from pkgutil import resolve_name


@dataclass(frozen=True, kw_only=True)
class Method:
    """A training method. Its recipe is `recipes/NAME.py`, and its command is `sprout NAME`."""

    config: str  # as module:class, within the package
    trainer: str
    from_scratch: bool = False  # whether it builds a new model instead of loading one

    # The rest is for the help. A test holds it to the real flags and defaults.
    summary: str  # its line in `sprout --help`
    description: str
    example: str  # the flags of an example
    flags: dict[str, str]  # its own most useful flags, each with its help
    learning_rate: float = 5e-5
    epochs: int = 1
    batch_size: int = 16
    batch_of: str = "Rows"
    note: str = ""


METHODS = {
    "sft": Method(
        config="training.sft:SFTArguments",
        trainer="trainers.sft:SproutSFTTrainer",
        summary="fine-tune on prompts and their answers",
        description="Fine-tune a model on prompts and their answers.",
        example="--dataset_name tickets.csv --columns prompt=Message,completion=Team",
        flags={"--packing": "Join several short rows into each row of a batch."},
        learning_rate=2e-4,
        epochs=3,
        note="A file of under 1,000 short answers gets its own batch size, epochs and LoRA learning rate, "
        "and the run prints them.",
    ),
    "dpo": Method(
        config="training.dpo:DPOArguments",
        trainer="trainers.dpo:SproutDPOTrainer",
        summary="train on pairs of a better and a worse answer",
        description="Train a model on pairs of a better and a worse answer.",
        example="--dataset_name pairs.jsonl",
        flags={"--beta X": "A higher value holds the model closer to its start. [0.1]"},
    ),
    "orpo": Method(
        config="trainers.orpo:ORPOArguments",
        trainer="trainers.orpo:SproutORPOTrainer",
        summary="train on such pairs without a reference model",
        description="Train a model on pairs of a better and a worse answer, without a reference model.",
        example="--dataset_name pairs.jsonl",
        flags={"--beta X": "The weight of the preference beside the likelihood. [0.1]"},
    ),
    "kto": Method(
        config="trainers.kto:KTOArguments",
        trainer="trainers.kto:SproutKTOTrainer",
        summary="train on answers that are labelled good or bad",
        description="Train a model on answers that are labelled good or bad.",
        example="--dataset_name thumbs.jsonl",
        flags={"--beta X": "A higher value holds the model closer to its start. [0.1]"},
    ),
    "grpo": Method(
        config="training.grpo:GRPOArguments",
        trainer="trainers.grpo:SproutGRPOTrainer",
        summary="train against a reward function",
        description="Train a model on prompts, towards the answers that a reward function prefers.",
        example="--dataset_name prompts.jsonl --reward valid_json",
        flags={
            "--reward NAME": "exact_match, valid_json, regex:PATTERN or file.py:function.",
            "--num_generations N": "Answers to compare for each prompt. [8]",
            "--max_completion_length N": "The most tokens in an answer. [512]",
        },
        batch_of="Answers",
    ),
    "pretrain": Method(
        config="training.sft:PretrainArguments",
        trainer="trainers.sft:SproutSFTTrainer",
        from_scratch=True,
        summary="train a tokenizer and a new model on plain text",
        description="Train a tokenizer and a new Sprout model on plain text.",
        example="--dataset_name stories.txt",
        flags={"--optim NAME": "The optimizer; muon often learns faster. [adamw_torch_fused]"},
        learning_rate=3e-3,
        epochs=3,
        batch_size=8,
    ),
}
FINE_TUNING_METHODS = tuple(name for name, method in METHODS.items() if not method.from_scratch)


def method_classes(method: str) -> tuple[type, type]:
    """Return the classes of a method's config and trainer."""
    return _load(METHODS[method].config), _load(METHODS[method].trainer)


def recipe_settings(method: str) -> tuple[type, ...]:
    """Return the dataclasses that hold a recipe's flags."""
    model = "runs.models:ArchitectureArguments" if METHODS[method].from_scratch else "runs.models:ModelArguments"
    return _load(model), _load("training.data_arguments:DataArguments"), _load(METHODS[method].config)


def _load(name: str) -> type:
    return resolve_name(f"sprout_hf.{name}")
