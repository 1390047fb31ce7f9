"""Tiny random models in the form of real families, each with its kind of tokenizer and its real chat template."""

import json

import torch
from helpers import STORIES
from templates import FOLDER
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import AutoConfig, AutoModelForCausalLM, TokenizersBackend

WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|DIGITS| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
LLAMA_3_ROPE = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 32.0, "original_max_position_embeddings": 16}
LLAMA_3_ROPE |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
HEADERS = ["<|eot_id|>", "<|begin_of_text|>", "<|start_header_id|>", "<|end_header_id|>"]
CHATML = ["<|im_end|>", "<|im_start|>"]
# Each has its architecture, its way of splitting text, its template, its special tokens, and more of its config.
FAMILIES = {
    "llama 3": ("llama", r"\p{N}{1,3}", "llama3", HEADERS, {"rope_parameters": LLAMA_3_ROPE}),
    "llama 2": ("llama", None, None, ["</s>", "<s>", "<unk>"], {"attention_bias": True}),
    "qwen2": ("qwen2", r"\p{N}", "qwen2_5", CHATML, {"tie_word_embeddings": True}),
    "qwen3": ("qwen3", r"\p{N}", "qwen3", CHATML, {"head_dim": 32}),
}  # fmt: skip


def save_family(name, folder="model", **config):
    kind, digits, template, special, more = FAMILIES[name]
    if digits:
        backend = Tokenizer(models.BPE(ignore_merges=kind == "llama"))
        split = pre_tokenizers.Split(Regex(WORDS.replace("DIGITS", digits)), "isolated")
        backend.pre_tokenizer = pre_tokenizers.Sequence([split, pre_tokenizers.ByteLevel(False, use_regex=False)])
        backend.decoder, first = decoders.ByteLevel(), {"initial_alphabet": pre_tokenizers.ByteLevel.alphabet()}
        backend.train_from_iterator([*STORIES, "12345 " * 99], trainers.BpeTrainer(vocab_size=600, **first))
    else:
        backend = Tokenizer(models.BPE())
        backend.pre_tokenizer = pre_tokenizers.Metaspace()
        backend.train_from_iterator(STORIES, trainers.BpeTrainer(vocab_size=500))
        rules = json.loads(backend.to_str())["model"]
        vocabulary = {
            token: number for number, token in enumerate([*(f"<0x{n:02X}>" for n in range(256)), *rules["vocab"]])
        }
        backend.model = models.BPE(vocabulary, list(map(tuple, rules["merges"])), byte_fallback=True)
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
        backend.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback()])
    backend.add_special_tokens(special)
    named = {"eos_token": special[0]} | ({"bos_token": special[1]} if kind == "llama" else {})
    if kind == "llama":
        start = (special[1], backend.token_to_id(special[1]))
        backend.post_processor = processors.TemplateProcessing(f"{special[1]} $A", special_tokens=[start])
    tokenizer = TokenizersBackend(tokenizer_object=backend, **named, **{"unk_token": "<unk>"} if not digits else {})
    tokenizer.chat_template = template and (FOLDER / f"{template}.jinja").read_text("utf-8")
    sizes = {"hidden_size": 64, "intermediate_size": 80, "num_hidden_layers": 2, "num_attention_heads": 4}
    sizes |= {"num_key_value_heads": 2, "initializer_range": 0.2, "max_position_embeddings": 512}
    torch.manual_seed(0)
    config = AutoConfig.for_model(
        kind, vocab_size=len(tokenizer) + 3, eos_token_id=tokenizer.eos_token_id, **sizes | more | config
    )
    model = AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        for vector in (own for own in model.parameters() if own.ndim == 1):
            vector.add_(0.3 * torch.randn_like(vector))
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder
