"""The short help of each recipe. It imports nothing, so that it appears at once; a test holds it to the real flags."""

import textwrap

# For each recipe: what it does, the flags of its example, and its default learning rate, epochs and batch size.
_RECIPES = {
    "sft": (
        "Fine-tune a model on prompts and their answers.",
        "--dataset_name tickets.csv --columns prompt=Message,completion=Team",
        ("0.0002", "3", "16"),
    ),
    "dpo": (
        "Train a model on pairs of a better and a worse answer.",
        "--dataset_name pairs.jsonl",
        ("5e-05", "1", "16"),
    ),
    "orpo": (
        "Train a model on pairs of a better and a worse answer, without a reference model.",
        "--dataset_name pairs.jsonl",
        ("5e-05", "1", "16"),
    ),
    "kto": (
        "Train a model on answers that are labelled good or bad.",
        "--dataset_name thumbs.jsonl",
        ("5e-05", "1", "16"),
    ),
    "grpo": (
        "Train a model on prompts, towards the answers that a reward function prefers.",
        "--dataset_name prompts.jsonl --reward valid_json",
        ("5e-05", "1", "16"),
    ),
    "pretrain": (
        "Train a tokenizer and a new Sprout model on plain text.",
        "--dataset_name stories.txt",
        ("0.003", "3", "8"),
    ),
}
RECIPES = tuple(_RECIPES)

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
_METHOD = {
    "sft": {"--packing": "Join several short rows into each row of a batch."},
    "dpo": {"--beta X": "A higher value holds the model closer to its start. [0.1]"},
    "orpo": {"--beta X": "The weight of the preference beside the likelihood. [0.1]"},
    "kto": {"--beta X": "A higher value holds the model closer to its start. [0.1]"},
    "grpo": {
        "--reward NAME": "exact_match, valid_json, regex:PATTERN or file.py:function.",
        "--num_generations N": "Answers to compare for each prompt. [8]",
        "--max_completion_length N": "The most tokens in an answer. [512]",
    },
    "pretrain": {"--optim NAME": "The optimizer; muon often learns faster. [adamw_torch_fused]"},
}
_OUTPUT = {
    "--output_dir DIR": "The run's folder. By default a new one under runs/.",
    "--resume": "Continue the run in that folder, or start it if there is none.",
    "--push_to_hub": "Upload to the private repository --hub_model_id USER/NAME.",
    "--config FILE": "A YAML file of any of these flags.",
}


def recipe_help(name: str) -> str:
    summary, example, (rate, epochs, batch_size) = _RECIPES[name]
    is_new = name == "pretrain"
    training = {
        "--learning_rate X": f"The peak learning rate. [{rate}]",
        "--num_train_epochs X": f"Passes over the data. [{epochs}]",
        "--per_device_train_batch_size N": f"{'Answers' if name == 'grpo' else 'Rows'} in each update. [{batch_size}]",
        "--max_steps N": "Train for this many updates, in place of a number of epochs.",
        "--device NAME": "cpu, cuda or mps. By default the best that this machine has.",
    }
    groups = {
        "model": _NEW_MODEL if is_new else _MODEL,
        "data": _DATA if is_new else _DATA | _TASK,
        "training": _METHOD[name] | training,
        "output": _OUTPUT,
    }
    model = "" if is_new else "--model_name_or_path HuggingFaceTB/SmolLM2-135M-Instruct --use_peft \\\n      "
    parts = [f"usage: sprout {name} [options]", f"{summary} For example:", f"  sprout {name} {model}{example}"]
    for title, flags in groups.items():
        parts.append("\n".join([f"{title}:", *(f"  {flag:<33}{text}" for flag, text in flags.items())]))
    notes = "Defaults are in brackets."
    if name == "sft":
        notes += " A file of under 1,000 short answers gets its own batch size, epochs and LoRA learning rate, and the"
        notes += " run prints them."
    notes += f" `sprout check {name}` tests the same flags without training. `sprout {name} --help-all` lists every"
    return "\n\n".join([*parts, textwrap.fill(f"{notes} flag, including all of TRL's.", 100, break_on_hyphens=False)])
