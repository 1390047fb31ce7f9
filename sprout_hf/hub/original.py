"""Convert the original Sprout's bundles, checkpoints and tokenizers."""

import hashlib
import pickle
import re
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from safetensors.torch import load_file

from sprout_hf.errors import SproutError, as_sprout_error
from sprout_hf.loading.names import looks_like_hub_id
from sprout_hf.model import SproutConfig, SproutForCausalLM, SproutTokenizer
from sprout_hf.storage import Json, read_json, sha256_of
from sprout_hf.utils.outputs import staged_folder

TOKENIZER_FILE = "tokenizer.model"
WEIGHTS_FILE = "model.safetensors"

# The components of the original's tensor names, and their names here.
_NAMES = {
    "tok_emb": "model.embed_tokens",
    "pos_emb": "model.embed_positions",
    "blocks": "model.layers",
    "attn_norm": "input_layernorm",
    "mlp_norm": "post_attention_layernorm",
    "attn": "self_attn",
    "wq": "q_proj",
    "wk": "k_proj",
    "wv": "v_proj",
    "wo": "o_proj",
    "w1": "gate_proj",
    "w2": "down_proj",
    "w3": "up_proj",
    "norm": "model.norm",
    "head": "lm_head",
}


def convert(source: str, out: Path, tokenizer_file: Path | None = None) -> SproutForCausalLM | None:
    """Write `source` to `out` as a Transformers folder. A bare tokenizer gives a tokenizer folder, and no model."""
    path = _locate(source)
    with staged_folder(out) as staging:
        if path.is_file() and path.suffix == ".model":
            read_tokenizer(path).save_pretrained(staging)
            return None
        if path.is_dir():
            tokenizer_file = tokenizer_file or path / TOKENIZER_FILE
            sizes, weights = _read_bundle(path, tokenizer_file)
        else:
            tokenizer_file = tokenizer_file or path.with_name(TOKENIZER_FILE)
            sizes, weights = _read_checkpoint(path, tokenizer_file)
        with as_sprout_error(f"{source} does not hold a Sprout model"):
            model = _build_model(sizes, weights)
        tokenizer = read_tokenizer(tokenizer_file, model.config.max_position_embeddings)
        if len(tokenizer) != model.config.vocab_size:
            raise SproutError(f"{tokenizer_file} has {len(tokenizer)} tokens, the model {model.config.vocab_size}")
        model.save_pretrained(staging)
        tokenizer.save_pretrained(staging)
    return model


def read_tokenizer(path: Path, context: int = 512) -> SproutTokenizer:
    """Read the original's tokenizer file, in which each line is a merge of two token ids."""
    with as_sprout_error(f"{path} is not a Sprout tokenizer"):
        merges = []
        for number, line in enumerate(path.read_text(encoding="utf-8-sig").rstrip().splitlines(), 1):
            pair = re.fullmatch(r"\s*(\d+)\s+(\d+)\s*", line)
            if not pair:
                raise ValueError(f"line {number} is not two ids")
            merges.append((int(pair[1]), int(pair[2])))
        if not merges:
            raise ValueError("it is empty")
        return SproutTokenizer.from_merges(merges, context)


def _locate(source: str) -> Path:
    if Path(source).exists():
        return Path(source)
    if not looks_like_hub_id(source):
        raise SproutError(f"{source}: no such file or folder")
    with as_sprout_error(f"{source} is no local path, and the Hub did not give it"):
        return Path(snapshot_download(source, allow_patterns=["config.json", WEIGHTS_FILE, TOKENIZER_FILE]))


def _read_bundle(folder: Path, tokenizer_file: Path) -> tuple[Json, dict[str, torch.Tensor]]:
    if not (folder / "config.json").is_file():
        raise SproutError(f"{folder} has no config.json, so it is no bundle; for a checkpoint, name the .pt file")
    config = read_json(folder / "config.json")
    if not {"model", "sha256"} <= config.keys():
        raise SproutError(f"{folder} is not a bundle of the original Sprout: its config.json lacks 'model' or 'sha256'")
    with as_sprout_error(f"cannot read the bundle {folder}"):
        for name, file in ((WEIGHTS_FILE, folder / WEIGHTS_FILE), (TOKENIZER_FILE, tokenizer_file)):
            if sha256_of(file) != config["sha256"][name]:
                raise SproutError(f"{file} is damaged or from another bundle: its checksum is not config.json's")
        return config["model"], load_file(folder / WEIGHTS_FILE)


def _read_checkpoint(path: Path, tokenizer_file: Path) -> tuple[Json, dict[str, torch.Tensor]]:
    try:
        checkpoint = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise SproutError(f"{path} is damaged, or holds objects that are not safe to load") from error
    except Exception as error:
        raise SproutError(f"{path} is damaged or is not a PyTorch checkpoint") from error
    try:
        sizes, weights, expected = checkpoint["config"], checkpoint["model"], checkpoint["fingerprint"]["tokenizer"]
    except (KeyError, TypeError, IndexError) as error:
        raise SproutError(f"{path} is not a Sprout checkpoint: it lacks 'model', 'config' or 'fingerprint'") from error
    if not tokenizer_file.is_file():
        raise SproutError(f"{tokenizer_file} does not exist; name the checkpoint's tokenizer with --tokenizer")
    if hashlib.blake2b(tokenizer_file.read_bytes(), digest_size=8).hexdigest() != expected:
        raise SproutError(
            f"{tokenizer_file} is not the tokenizer of {path}: the fingerprints differ; "
            "name the right one with --tokenizer"
        )
    return sizes, weights


def _build_model(sizes: Json, weights: dict[str, torch.Tensor]) -> SproutForCausalLM:
    config = SproutConfig(
        vocab_size=sizes["vocab"],
        hidden_size=sizes["dim"],
        num_hidden_layers=sizes["n_layer"],
        num_attention_heads=sizes["n_head"],
        max_position_embeddings=sizes["ctx"],
        position_embedding_type=sizes.get("pos", "rope"),
    )
    state = {
        ".".join(_NAMES.get(part, part) for part in name.removeprefix("_orig_mod.").split(".")): tensor
        for name, tensor in weights.items()
    }
    state.setdefault("model.embed_tokens.weight", state["lm_head.weight"])
    model = SproutForCausalLM(config)
    expected = model.state_dict()
    for name in sorted(expected.keys() | state.keys()):
        if name not in expected or name not in state or expected[name].shape != state[name].shape:
            raise ValueError(f"the tensor {name} does not fit its config")
    model.load_state_dict(state)
    return model
