"""Tiny random models in the form of real families, each with its kind of tokenizer and its real chat template."""

import json
import os
import re
from pathlib import Path

import torch
from helpers import STORIES
from templates import read_template
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, TokenizersBackend

WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|DIGITS| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
GPT_4, QWEN = WORDS.replace("DIGITS", r"\p{N}{1,3}"), WORDS.replace("DIGITS", r"\p{N}")
UPPER, LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
TEKKEN = rf"[^\r\n\p{{L}}\p{{N}}]?{UPPER}*{LOWER}+|[^\r\n\p{{L}}\p{{N}}]?{UPPER}+{LOWER}*"
TEKKEN += r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"

HEADERS = ["<|eot_id|>", "<|begin_of_text|>", "<|start_header_id|>", "<|end_header_id|>"]
CHATML = ["<|im_end|>", "<|im_start|>"]
TURNS = ["<end_of_turn>", "<bos>", "<unk>", "<start_of_turn>"]
INST = ["</s>", "<s>", "<unk>", "[INST]", "[/INST]"]
ROLES = ["<|end_of_text|>", "<|start_of_role|>", "<|end_of_role|>", *CHATML]

LLAMA_3_ROPE = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 32.0, "original_max_position_embeddings": 16}
LLAMA_3_ROPE |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
GEMMA_3 = {"num_hidden_layers": 6, "num_key_value_heads": 1, "head_dim": 32, "query_pre_attn_scalar": 32}
GEMMA_3 |= {"sliding_window": 24, "initializer_range": 0.05, "tie_word_embeddings": False}  # tied, it repeats a token
QWEN_3_5 = {"layer_types": ["linear_attention", "full_attention"], "head_dim": 32, "linear_key_head_dim": 16}
QWEN_3_5 |= {"linear_value_head_dim": 16, "linear_num_key_heads": 2, "linear_num_value_heads": 2}
QWEN_3_5 |= {"rope_parameters": {"rope_theta": 1e7, "partial_rotary_factor": 0.25, "mrope_section": [2, 1, 1]}}
LFM_2 = {"layer_types": ["conv", "full_attention"], "block_multiple_of": 16}
GRANITE_4 = {"layer_types": ["mamba", "attention"], "mamba_n_heads": 4, "mamba_d_head": 32, "mamba_d_state": 8}
GRANITE_4 |= {"mamba_chunk_size": 16, "num_local_experts": 0, "num_experts_per_tok": 0, "shared_intermediate_size": 80}
GRANITE_3 = {"logits_scaling": 3.0, "residual_multiplier": 0.25, "embedding_multiplier": 12.0}
GRANITE_3 |= {"attention_multiplier": 0.0625}
GRANITE_4 |= GRANITE_3 | {"position_embedding_type": "nope"}
GRANITE_4_DENSE = GRANITE_4 | {"layer_types": ["attention"] * 2, "position_embedding_type": "rope"}
GRANITE_4_DENSE |= {"shared_intermediate_size": 96}

# Each has its architecture, its way of splitting text, its template, its special tokens, and more of its config.
FAMILIES = {
    "llama 3": ("llama", GPT_4, "llama3", HEADERS, {"rope_parameters": LLAMA_3_ROPE}),
    "llama 2": ("llama", "first", None, INST[:3], {"attention_bias": True}),
    "mistral": ("mistral", "first", "mistral", INST, {"sliding_window": None}),
    "mistral nemo": ("mistral", TEKKEN, "mistral", INST, {"sliding_window": None}),
    "qwen2": ("qwen2", QWEN, "qwen2_5", CHATML, {"tie_word_embeddings": True}),
    "qwen3": ("qwen3", QWEN, "qwen3", CHATML, {"head_dim": 32}),
    "qwen3.5": ("qwen3_5_text", QWEN, "qwen3_5_nothink", CHATML, QWEN_3_5),
    "gemma3": ("gemma3_text", "never", "gemma3", TURNS, GEMMA_3),
    "smollm3": ("smollm3", GPT_4, "smollm3", CHATML, {"num_hidden_layers": 4}),
    "lfm2": ("lfm2", GPT_4, "lfm2", [CHATML[0], "<|startoftext|>", CHATML[1]], LFM_2),
    "granite4": ("granitemoehybrid", GPT_4, "granite4", ROLES, GRANITE_4),
    "granite4 dense": ("granitemoehybrid", GPT_4, "granite4", ROLES, GRANITE_4_DENSE),
    "granite3": ("granite", GPT_4, "granite4", ROLES, GRANITE_3),
}  # fmt: skip


def chat_template(name):
    """TRL carries none for SmolLM3 and Granite 4. They get Qwen 2.5's, unless SPROUT_TEST_TEMPLATES has theirs."""
    if name not in ("smollm3", "granite4"):
        return read_template(name)
    folder = os.environ.get("SPROUT_TEST_TEMPLATES")
    return Path(folder, f"{name}.jinja").read_text("utf-8") if folder else read_template("qwen2_5")


def byte_level(pattern, ignore_merges):
    backend = Tokenizer(models.BPE(ignore_merges=ignore_merges))
    split = pre_tokenizers.Split(Regex(pattern), "isolated")
    backend.pre_tokenizer = pre_tokenizers.Sequence([split, pre_tokenizers.ByteLevel(False, use_regex=False)])
    backend.decoder, first = decoders.ByteLevel(), {"initial_alphabet": pre_tokenizers.ByteLevel.alphabet()}
    merged = "12345 inCase " if pattern == TEKKEN else "12345 "  # text that another pattern would split differently
    backend.train_from_iterator([*STORIES, merged * 99], trainers.BpeTrainer(vocab_size=600, **first))
    return backend


def sentencepiece(prepend_scheme):
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.Metaspace()
    backend.train_from_iterator(STORIES, trainers.BpeTrainer(vocab_size=500))
    rules = json.loads(backend.to_str())["model"]
    tokens = [*(f"<0x{n:02X}>" for n in range(256)), *rules["vocab"]]
    vocabulary = {token: number for number, token in enumerate(tokens)}
    backend.model = models.BPE(vocabulary, list(map(tuple, rules["merges"])), byte_fallback=True)
    if prepend_scheme == "never":
        backend.normalizer, backend.pre_tokenizer = normalizers.Replace(" ", "▁"), pre_tokenizers.Sequence([])
    else:
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=prepend_scheme, split=False)
    backend.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback()])
    return backend


def save_family(name, folder="model", **config):
    kind, splitting, template, special, more = FAMILIES[name]
    is_sentencepiece = splitting in ("first", "never")
    backend = sentencepiece(splitting) if is_sentencepiece else byte_level(splitting, splitting != QWEN)
    backend.add_special_tokens(special)
    template = template and chat_template(template)
    backend.add_tokens(sorted(set(re.findall("</?think>", template or ""))))
    named = {"eos_token": "<|im_end|>" if "<|im_end|>" in (template or "") else special[0]} | (
        {"unk_token": "<unk>"} if is_sentencepiece else {}
    )
    if kind in ("llama", "mistral", "gemma3_text", "lfm2"):
        named["bos_token"], start = special[1], (special[1], backend.token_to_id(special[1]))
        backend.post_processor = processors.TemplateProcessing(f"{special[1]} $A", special_tokens=[start])
    tokenizer = TokenizersBackend(tokenizer_object=backend, chat_template=template, **named)
    sizes = {"hidden_size": 64, "intermediate_size": 80, "num_hidden_layers": 2, "num_attention_heads": 4}
    sizes |= {"num_key_value_heads": 2, "initializer_range": 0.2, "max_position_embeddings": 512}
    ids = {"eos_token_id": tokenizer.eos_token_id, "bos_token_id": tokenizer.bos_token_id, "pad_token_id": None}
    torch.manual_seed(0)
    config = AutoConfig.for_model(kind, vocab_size=len(tokenizer) + 3, **ids | sizes | more | config)
    model = AutoModelForCausalLM.from_config(config)
    if kind == "qwen3_5_text":  # its checkpoints also hold a vision model
        vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 64}
        whole = AutoConfig.for_model("qwen3_5", text_config=config.to_dict(), vision_config=vision)
        model = AutoModelForImageTextToText.from_config(whole)
    with torch.no_grad():
        for vector in (own for own in model.parameters() if own.ndim == 1):
            vector.add_(0.3 * torch.randn_like(vector))
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder
