"""Sprout's byte-level BPE: ids 0-255 are bytes, merge i makes id 256 + i, and four control tokens come last."""

import json
from collections.abc import Iterable, Sequence
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import TokenizersBackend

CONTROL_TOKENS = ("<|endoftext|>", "<|user|>", "<|assistant|>", "<|end|>")

# GPT-4's pattern, which the original uses.
SPLIT_PATTERN = (
    r"'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?+\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]++[\r\n]*|\s*[\r\n]|\s+(?!\S)|\s+"
)

CHAT_TEMPLATE = r"""
{%- for message in messages %}
    {%- set content = message['content'] %}
    {%- if content is not string or message['tool_calls'] %}
        {{- raise_exception('Sprout takes text messages only.') }}
    {%- endif %}
    {%- for token in ['<|endoftext|>', '<|user|>', '<|assistant|>', '<|end|>'] %}
        {%- if token in content %}
            {{- raise_exception('A message holds the control token ' + token + '.') }}
        {%- endif %}
    {%- endfor %}
    {%- set follows_system = loop.index0 == 1 and messages[0]['role'] == 'system' %}
    {%- if message['role'] == 'system' and loop.first %}
        {{- '<|user|>\n' + content }}
        {%- if loop.last or messages[1]['role'] != 'user' %}
            {{- '<|end|>' }}
        {%- endif %}
    {%- elif message['role'] == 'user' and follows_system %}
        {{- '\n\n' + content + '<|end|>' }}
    {%- elif message['role'] == 'user' %}
        {{- ('' if loop.first else '\n') + '<|user|>\n' + content + '<|end|>' }}
    {%- elif message['role'] == 'assistant' %}
        {{- ('' if loop.first else '\n') + '<|assistant|>\n' }}
        {%- generation %}{{ content + '<|end|>' }}{% endgeneration %}
    {%- else %}
        {{- raise_exception('Sprout takes one system message, then user and assistant turns; got ' + message['role']) }}
    {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- '\n<|assistant|>\n' }}
{%- endif %}
""".strip()


def byte_symbols() -> list[str]:
    """The character that `ByteLevel` writes for each byte: itself if printable, else the next one from U+0100."""
    stand_ins = map(chr, range(256, 512))
    return [chr(byte) if chr(byte).isprintable() and byte != 32 else next(stand_ins) for byte in range(256)]


def _pipeline(model: Any) -> Tokenizer:
    tokenizer = Tokenizer(model)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(SPLIT_PATTERN), behavior="isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


class SproutTokenizer(TokenizersBackend):
    """Sprout's tokenizer and chat template. Load one with `from_pretrained`."""

    # No __init__: with one, Transformers would rebuild the pipeline on loading and lose the pre-tokenizer.

    model_input_names = ["input_ids", "attention_mask"]
    padding_side = "left"

    @classmethod
    def from_merges(cls, merges: Sequence[tuple[int, int]], context: int = 512) -> "SproutTokenizer":
        """Build the tokenizer from pairs of ids, earliest merge first."""
        symbols = byte_symbols()
        for number, (left, right) in enumerate(merges, 1):
            if not (0 <= left < len(symbols) and 0 <= right < len(symbols)):
                raise ValueError(f"merge {number} uses an id that no earlier merge makes")
            symbols.append(symbols[left] + symbols[right])
        vocab = {symbol: index for index, symbol in enumerate(symbols)}
        if len(vocab) < len(symbols):
            raise ValueError("two merges make the same token")
        backend = _pipeline(models.BPE(vocab, [(symbols[left], symbols[right]) for left, right in merges]))
        backend.add_special_tokens([AddedToken(token, special=True, normalized=False) for token in CONTROL_TOKENS])
        return cls(
            tokenizer_object=backend,
            eos_token="<|end|>",
            pad_token="<|endoftext|>",
            extra_special_tokens=["<|user|>", "<|assistant|>"],
            chat_template=CHAT_TEMPLATE,
            model_max_length=context,
            clean_up_tokenization_spaces=False,
        )

    @classmethod
    def from_texts(cls, texts: Iterable[str], vocab_size: int = 4096, context: int = 512) -> "SproutTokenizer":
        """Learn the merges from `texts`. Too little text gives a smaller vocabulary."""
        symbols = byte_symbols()
        if vocab_size < (smallest := len(symbols) + len(CONTROL_TOKENS)):
            raise ValueError(f"vocab_size must be at least {smallest}, for the bytes and the control tokens")
        learner = _pipeline(models.BPE())
        size = vocab_size - len(CONTROL_TOKENS)
        learner.train_from_iterator(
            texts, trainers.BpeTrainer(vocab_size=size, initial_alphabet=symbols, show_progress=False)
        )
        ids = {symbol: index for index, symbol in enumerate(symbols)}
        merges = []
        for left, right in json.loads(learner.to_str())["model"]["merges"]:
            if left + right not in ids:
                merges.append((ids[left], ids[right]))
                ids[left + right] = len(ids)
        return cls.from_merges(merges, context)
