"""Write a tokenizer into a GGUF file, so that llama.cpp gives a text the same ids."""

import json
import re
from typing import TYPE_CHECKING

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from sprout_hf.errors import SproutError
from sprout_hf.loading.inspection import stop_tokens
from sprout_hf.loading.models import row_tokenizer_of
from sprout_hf.storage import Json
from sprout_hf.tokenization.chat import any_of
from sprout_hf.tokenization.rows import message

if TYPE_CHECKING:
    from gguf import GGUFWriter

# llama.cpp knows pre-tokenizers by name. The name is found from how a tokenizer splits this text.
_PROBE = "I'LL pay\t12345 (Now).\n\n  x 7 inCase e\u0301a"
_GPT_4 = ("I", "'LL", " pay", "\t", "123", "45", " (", "Now", ").\n\n", " ", " x", " ", "7", " inCase", " e", "\u0301a")
_GPT_2 = ("I", "'", "LL", " pay", "\t", "12345", " (", "Now", ").", "\n\n ", " x", " 7", " inCase", " e", "\u0301", "a")
_QWEN_2 = (*_GPT_4[:4], *"12345", *_GPT_4[6:])
_SPLITS = {
    _GPT_4: "dbrx",
    _GPT_2: "gpt-2",
    _QWEN_2: "qwen2",
    (*_QWEN_2[:-3], " in", "Case", " e\u0301a"): "tekken",
    (*_GPT_2[:5], *"12345", *_GPT_2[6:11], " ", "7", *_GPT_2[12:]): "smollm",
}


class NoGGUFForm(SproutError):
    """The model has something that the export does not write, although llama.cpp's own converter may."""


def add_vocabulary(writer: "GGUFWriter", model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> None:
    from gguf import TokenType

    rules, size = json.loads(tokenizer.backend_tokenizer.to_str()), model.config.vocab_size
    by_id = {number: token for token, number in tokenizer.get_vocab().items()}
    tokens = [by_id.get(number, f"[PAD{number}]") for number in range(size)]
    kinds = [TokenType.NORMAL if number in by_id else TokenType.UNUSED for number in range(size)]
    if rules["model"]["type"] != "BPE":
        raise NoGGUFForm(f"a {rules['model']['type']} tokenizer")
    if rules["model"]["byte_fallback"]:
        _add_sentencepiece(writer, tokens, rules, tokenizer)
        kinds = [
            TokenType.BYTE if re.fullmatch("<0x..>", token) else kind for token, kind in zip(tokens, kinds, strict=True)
        ]
    else:
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(_pre_tokenizer_name(tokenizer, rules))
        writer.add_token_merges([" ".join(pair) for pair in rules["model"]["merges"]])
    stops = stop_tokens(model, tokenizer)
    for number, token in tokenizer.added_tokens_decoder.items():
        if number < size and token.content.strip("▁"):  # llama.cpp would print Gemma's runs of spaces as ▁
            kinds[number] = TokenType.CONTROL if token.special or number in stops else TokenType.USER_DEFINED
    writer.add_token_list(tokens)
    writer.add_token_types(kinds)

    row_tokenizer = row_tokenizer_of(model, tokenizer)
    spare = stops[0] if tokenizer.pad_token_id is None else tokenizer.pad_token_id
    # A BOS token is named even if it is never added, since llama.cpp would otherwise use token 11.
    writer.add_bos_token_id(spare if tokenizer.bos_token_id is None else tokenizer.bos_token_id)
    writer.add_add_bos_token(row_tokenizer.bos is not None)
    writer.add_pad_token_id(spare)
    for add, stop in zip(
        (writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id), stops, strict=False
    ):
        add(stop)


def _pre_tokenizer_name(tokenizer: PreTrainedTokenizerBase, rules: Json) -> str:
    splitter = tokenizer.backend_tokenizer.pre_tokenizer
    pieces = tuple(_PROBE[start:end] for _, (start, end) in splitter.pre_tokenize_str(_PROBE)) if splitter else ()
    name = _SPLITS.get(pieces)
    if name is None or "ByteLevel" not in json.dumps(rules["pre_tokenizer"]):
        raise NoGGUFForm("the way in which this tokenizer splits text")
    # llama-bpe splits as dbrx does, but looks a whole word up before it tries merges.
    return "llama-bpe" if name == "dbrx" and rules["model"].get("ignore_merges") else name


def _add_sentencepiece(
    writer: "GGUFWriter", tokens: list[str], rules: Json, tokenizer: PreTrainedTokenizerBase
) -> None:
    """Add token scores that follow the merge ranks, since llama.cpp merges by score and Transformers by rank."""
    merges = rules["model"]["merges"]
    ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(merges)))}
    writer.add_tokenizer_model("llama")
    writer.add_tokenizer_pre("default")
    writer.add_token_scores([-float(ranks.get(token, len(merges))) for token in tokens])
    writer.add_add_space_prefix(_adds_space_prefix(tokenizer))
    if tokenizer.unk_token_id is not None:
        writer.add_unk_token_id(tokenizer.unk_token_id)


def _adds_space_prefix(tokenizer: PreTrainedTokenizerBase) -> bool:
    """Return the setting under which llama.cpp gives a prompt its trained tokens.

    llama.cpp puts a space before every stretch of text between added tokens, or before none.
    """
    prompt = "One two"
    if tokenizer.chat_template:
        turns = [message("user", "One"), message("assistant", "Two"), message("user", "Three")]
        prompt = str(tokenizer.apply_chat_template(turns, add_generation_prompt=True, tokenize=False))
    added, model = tokenizer.get_added_vocab(), tokenizer.backend_tokenizer.model
    parts = any_of(added).split(prompt)
    for prefix in ("", "▁"):
        ids = []
        for part in filter(None, parts):
            ids += (
                [added[part]]
                if part in added
                else [token.id for token in model.tokenize(prefix + part.replace(" ", "▁"))]
            )
        if ids == tokenizer.encode(prompt, add_special_tokens=False):
            return bool(prefix)
    raise SproutError(
        "llama.cpp would tokenize this model's prompts differently from training; export a folder instead"
    )
