"""A tokenizer in llama.cpp's terms. It has no pattern of its own for splitting text, but a name for each known one."""

import json
import re
from typing import TYPE_CHECKING

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from sprout_hf.errors import SproutError
from sprout_hf.loading.models import encoder_of, stop_tokens
from sprout_hf.storage import Json

if TYPE_CHECKING:
    from gguf import GGUFWriter

# The names are told apart by how a tokenizer cuts this text.
_PROBE = "I'LL pay\t12345 (Now).\n\n  x 7"
_GPT_4 = ("I", "'LL", " pay", "\t", "123", "45", " (", "Now", ").\n\n", " ", " x", " ", "7")
_SPLITS = {
    _GPT_4: "dbrx",
    (*_GPT_4[:4], *"12345", *_GPT_4[6:]): "qwen2",
    ("I", "'", "LL", " pay", "\t", "12345", " (", "Now", ").", "\n\n ", " x", " 7"): "gpt-2",
    ("I", "'", "LL", " pay", "\t", *"12345", " (", "Now", ").", "\n\n ", " x", " ", "7"): "smollm",
}


def add_vocabulary(writer: "GGUFWriter", model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> None:
    from gguf import TokenType

    rules, size = json.loads(tokenizer.backend_tokenizer.to_str()), model.config.vocab_size
    by_id = {number: token for token, number in tokenizer.get_vocab().items()}
    tokens = [by_id.get(number, f"[PAD{number}]") for number in range(size)]
    kinds = [TokenType.NORMAL if number in by_id else TokenType.UNUSED for number in range(size)]
    if rules["model"]["type"] != "BPE":
        raise SproutError(f"GGUF export covers BPE tokenizers, and this one is {rules['model']['type']}")
    if rules["model"]["byte_fallback"]:
        _add_sentencepiece(writer, tokens, rules, tokenizer)
        kinds = [
            TokenType.BYTE if re.fullmatch("<0x..>", token) else kind for token, kind in zip(tokens, kinds, strict=True)
        ]
    else:
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(_splitting(tokenizer, rules))
        writer.add_token_merges([" ".join(pair) for pair in rules["model"]["merges"]])
    stops = stop_tokens(model, tokenizer)
    for number, token in tokenizer.added_tokens_decoder.items():
        if number < size:
            kinds[number] = TokenType.CONTROL if token.special or number in stops else TokenType.USER_DEFINED
    writer.add_token_list(tokens)
    writer.add_token_types(kinds)

    encoder = encoder_of(model, tokenizer)
    spare = stops[0] if tokenizer.pad_token_id is None else tokenizer.pad_token_id
    # Even if it is never added, since llama.cpp would otherwise take token 11 for it.
    writer.add_bos_token_id(spare if tokenizer.bos_token_id is None else tokenizer.bos_token_id)
    writer.add_add_bos_token(encoder.bos is not None)
    writer.add_pad_token_id(spare)
    for add, stop in zip(
        (writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id), stops, strict=False
    ):
        add(stop)
    if tokenizer.chat_template:
        writer.add_chat_template(_without_marks(tokenizer.get_chat_template()))


def _splitting(tokenizer: PreTrainedTokenizerBase, rules: Json) -> str:
    splitter = tokenizer.backend_tokenizer.pre_tokenizer
    pieces = tuple(_PROBE[start:end] for _, (start, end) in splitter.pre_tokenize_str(_PROBE)) if splitter else ()
    if (name := _SPLITS.get(pieces)) is None or "ByteLevel" not in json.dumps(rules["pre_tokenizer"]):
        raise SproutError(
            "this tokenizer splits text in a way that GGUF export does not cover; use llama.cpp's converter"
        )
    return "llama-bpe" if name == "dbrx" and rules["model"].get("ignore_merges") else name  # it takes whole words first


def _add_sentencepiece(
    writer: "GGUFWriter", tokens: list[str], rules: Json, tokenizer: PreTrainedTokenizerBase
) -> None:
    """It merges by the score of the result, where Transformers goes by the rank of the merge."""
    merges = rules["model"]["merges"]
    ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(merges)))}
    writer.add_tokenizer_model("llama")
    writer.add_tokenizer_pre("default")
    writer.add_token_scores([-float(ranks.get(token, len(merges))) for token in tokens])
    writer.add_add_space_prefix(tokenizer.tokenize("a")[0].startswith("▁"))
    if tokenizer.unk_token_id is not None:
        writer.add_unk_token_id(tokenizer.unk_token_id)


def _without_marks(template: str) -> str:
    """Only Transformers knows the tag that marks an answer."""
    return re.sub(r"{%([-+]?)\s*(?:end)?generation\s*([-+]?)%}", r"{#\1 \2#}", template)
