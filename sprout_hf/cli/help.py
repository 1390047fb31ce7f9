"""The short help of each recipe. It imports no library, so that it appears at once."""

import textwrap

from sprout_hf.training.methods import METHODS

RECIPES = tuple(METHODS)

_MODEL = {
    "--model_name_or_path NAME": "A folder, a Hub id or an adapter. [sprout-nano]",
    "--use_peft": "Train a LoRA adapter instead of every weight.",
    "--lora_r N": "The adapter's rank. [16]",
    "--load_in_4bit": "Quantize the adapter's base to save memory; or --load_in_8bit.",
}
_NEW_MODEL = {
    "--hidden_size N": "The model's width. [128]",
    "--num_hidden_layers N": "The model's depth. [4]",
    "--max_position_embeddings N": "The most tokens that it reads at once. [512]",
    "--vocab_size N": "The size of the tokenizer. [4096]",
}
_DATA = {
    "--dataset_name FILE...": "Tables, JSON, text, folders or Hub datasets. By default a sample.",
    "--columns MAP": "Which columns to read, as in prompt=Subject+Body,completion=Team.",
    "--validation FILE": "Rows to validate on. By default a share of the data is held out.",
}
_TASK = {
    "--system TEXT": "A system prompt, which is saved with the model.",
    "--tools FILE": "The tools that the model may call, as a JSON list.",
    "--schema FILE": "The JSON Schema of the answers. By default it is learnt from them.",
}
_OUTPUT = {
    "--output_dir DIR": "The run's folder. By default a new one under runs/.",
    "--resume": "Continue the run in that folder, or start it if there is none.",
    "--push_to_hub": "Upload to the private repository --hub_model_id USER/NAME.",
    "--config FILE": "A YAML file of any of these flags.",
}


def recipe_help(name: str) -> str:
    method = METHODS[name]
    training = {
        "--learning_rate X": f"The peak learning rate. [{method.learning_rate}]",
        "--num_train_epochs X": f"Passes over the data. [{method.epochs}]",
        "--per_device_train_batch_size N": f"{method.batch_of} in each update. [{method.batch_size}]",
        "--max_steps N": "Train for this many updates, in place of a number of epochs.",
        "--device NAME": "cpu, cuda or mps. By default the best that this machine has.",
    }
    groups = {
        "model": _NEW_MODEL if method.from_scratch else _MODEL,
        "data": _DATA if method.from_scratch else _DATA | _TASK,
        "training": method.flags | training,
        "output": _OUTPUT,
    }
    example = method.example
    if not method.from_scratch:
        example = f"--model_name_or_path HuggingFaceTB/SmolLM2-135M-Instruct --use_peft \\\n      {example}"
    parts = [f"usage: sprout {name} [options]", f"{method.description} For example:", f"  sprout {name} {example}"]
    for title, flags in groups.items():
        lines = [f"  {flag:<33}{text}" for flag, text in flags.items()]
        parts.append("\n".join([f"{title}:", *lines]))
    notes = [
        "Defaults are in brackets.",
        method.note,
        f"`sprout check {name}` tests the same flags without training.",
        f"`sprout {name} --help-all` lists every flag, including all of TRL's.",
    ]
    parts.append(textwrap.fill(" ".join(note for note in notes if note), 100, break_on_hyphens=False))
    return "\n\n".join(parts)
