"""Save a folder so that llama.cpp's own converter reads it rightly. Transformers loads it as it would any other."""

import json
from pathlib import Path

from transformers import PreTrainedConfig

from sprout_hf.storage import write_text


def converter_command(config: PreTrainedConfig, outtype: str) -> str:
    """Return the command that converts the folder `merged`."""
    outtype = outtype if outtype in ("f32", "f16") else "q8_0"  # the converter writes no smaller type
    # Transformers loads no weights for multi-token prediction, which the converter would otherwise expect.
    flags = " --no-mtp" if config.model_type.startswith(("qwen3_5", "qwen3_next")) else ""
    return f"python convert_hf_to_gguf.py merged --outfile model.gguf --outtype {outtype}{flags}"


def use_older_names(folder: Path) -> None:
    """Replace the names that Transformers 5 has introduced, since the converter runs on Transformers 4."""
    config = json.loads((folder / "config.json").read_bytes())
    if config["model_type"] == "granitemoehybrid":  # the converter takes any layer but `attention` for Mamba
        older = {"full_attention": "attention", "linear_attention": "mamba"}
        config["layer_types"] = [older.get(kind, kind) for kind in config["layer_types"]]
        write_text(folder / "config.json", json.dumps(config, indent=2) + "\n")
    tokenizer = json.loads((folder / "tokenizer_config.json").read_bytes())
    if tokenizer.get("tokenizer_class") == "TokenizersBackend":
        tokenizer["tokenizer_class"] = "PreTrainedTokenizerFast"
    if isinstance(tokenizer.get("extra_special_tokens"), list):
        tokenizer["additional_special_tokens"] = tokenizer.pop("extra_special_tokens")
    write_text(folder / "tokenizer_config.json", json.dumps(tokenizer, indent=2) + "\n")
