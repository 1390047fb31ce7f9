"""TRL's copies of real chat templates, each with a byte-level tokenizer that has its markers as tokens."""

import re
from functools import cache
from importlib.resources import files
from pathlib import Path

import pytest
from helpers import OLDER_TRL
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

FOLDER = Path(str(files("trl"))) / "chat_templates"
NAMES = sorted(path.stem for path in FOLDER.glob("*.jinja") if not path.stem.endswith("_training"))
_MARKER = re.compile(r"<[|｜][\w▁:]+[|｜]?>|<\w+\|>|<(?:start|end)_of_\w+>|\[/?[A-Z_]{4,}\]")
_TAG = re.compile(r"</?(?:think|tool_call|assistant)>")


def read_template(name):
    if name not in NAMES and OLDER_TRL:
        pytest.skip(f"this TRL does not carry the template {name}")
    return (FOLDER / f"{name}.jinja").read_text("utf-8")


@cache
def tokenizer_for(name):
    """Its end token is a base model's: no template writes it unless it asks for `eos_token`."""
    template = read_template(name)
    backend = Tokenizer(models.BPE({char: i for i, char in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    backend.add_special_tokens(sorted(set(_MARKER.findall(template))))
    backend.add_tokens(sorted(set(_TAG.findall(template))))
    tokens = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "</s>"}
    return PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template, name_or_path=name, **tokens)


def trained_spans(tokenizer, tokens):
    """The text of each run of trained tokens, with all the text before it."""
    edges = [
        i
        for i in range(1, len(tokens.ids) + 1)
        if (tokens.weights[i : i + 1] != 0).any() != (tokens.weights[i - 1] != 0)
    ]
    pairs = zip(edges[0::2], edges[1::2], strict=True)
    return [(tokenizer.decode(tokens.ids[:start]), tokenizer.decode(tokens.ids[start:end])) for start, end in pairs]
