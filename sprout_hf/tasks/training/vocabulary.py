"""Give each fixed piece of the answers a token, as an entry of the vocabulary that no merge produces.

An added token would also be cut out of prompts, where the label `no` would split `note`. Such an entry never is, so
every tool tokenizes a prompt as before, and decodes the new ids. Only `RowTokenizer` encodes to them, in answers.
The exception is BPE with `ignore_merges`, as in Llama 3, which finds a one-word label that has no space before it.
"""

import json
from collections.abc import Sequence

from tokenizers import Tokenizer, pre_tokenizers
from tokenizers.models import BPE
from transformers import PreTrainedTokenizerBase

from sprout_hf.model import SproutTokenizer
from sprout_hf.tasks.training.fixed_pieces import Piece
from sprout_hf.tokenization.sequences import ANSWER_TOKENS, answer_tokens_of


def takes_new_entries(tokenizer: PreTrainedTokenizerBase) -> bool:
    """Return whether this is a BPE tokenizer of a kind that llama.cpp knows.

    Sprout's own does not count, since it has to stay what the original's files can hold.
    """
    if not tokenizer.is_fast or isinstance(tokenizer, SproutTokenizer):
        return False
    backend = tokenizer.backend_tokenizer
    return isinstance(backend.model, BPE) and (backend.model.byte_fallback or "ByteLevel" in str(backend.decoder))


def add_answer_tokens(tokenizer: PreTrainedTokenizerBase, pieces: Sequence[Piece]) -> dict[int, Piece]:
    """List the `pieces` as the tokenizer's answer tokens, and return those that needed a new id."""
    backend = tokenizer.backend_tokenizer
    rules = json.loads(backend.to_str())
    # Added tokens that are not in the model's vocabulary are numbered from its end as they load, so they go into it.
    vocabulary = rules["model"]["vocab"] | tokenizer.get_added_vocab()
    is_sentencepiece = rules["model"]["byte_fallback"]
    listed, new = dict(answer_tokens_of(tokenizer)), dict[int, Piece]()
    first = max(vocabulary.values()) + 1
    for piece in pieces:
        entry = piece.text.replace(" ", "▁") if is_sentencepiece else _as_byte_level(piece.text)
        if entry not in vocabulary:
            if is_sentencepiece and _is_two_entries(entry, vocabulary):
                continue
            vocabulary[entry] = first + len(new)
            new[vocabulary[entry]] = piece
        listed[piece.text] = vocabulary[entry]
    if new:
        rules["model"]["vocab"] = vocabulary
        backend.model = Tokenizer.from_str(json.dumps(rules)).model
    if listed:
        tokenizer.init_kwargs[ANSWER_TOKENS] = listed
    return new


def unlist_answer_tokens(tokenizer: PreTrainedTokenizerBase) -> None:
    """Spell out every answer from now on. The entries stay, since the model has embeddings for them."""
    tokenizer.init_kwargs.pop(ANSWER_TOKENS, None)


def _as_byte_level(text: str) -> str:
    ((entry, _),) = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False).pre_tokenize_str(text)
    return entry


def _is_two_entries(entry: str, vocabulary: dict[str, int]) -> bool:
    """Return whether llama.cpp would find `entry` in a prompt: for SentencePiece, it joins any two that make one."""
    return any(entry[:cut] in vocabulary and entry[cut:] in vocabulary for cut in range(1, len(entry)))
