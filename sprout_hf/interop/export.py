"""Export a model as a Transformers folder, or as a GGUF file with a Modelfile for Ollama.

An adapter is first merged into its full-precision base.
"""

import shlex
import shutil
from pathlib import Path

import torch
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedModel, PreTrainedTokenizerBase, TokenizersBackend
from transformers.utils import cached_file

from sprout_hf.data.task import Task
from sprout_hf.errors import SproutError
from sprout_hf.interop.gguf_files import NoGGUFForm, require_finite, require_gguf_form, write_gguf
from sprout_hf.interop.ollama import modelfile, write_modelfile
from sprout_hf.loading.models import load_config, load_model, without_peft
from sprout_hf.loading.names import has_file, locate
from sprout_hf.loading.registration import ADAPTER_CONFIG
from sprout_hf.loading.tasks import TRAINED_FILE, load_task, save_task, trained_rows_file
from sprout_hf.storage import read_json, require_replaceable_file, sha256_of, staged_file, staged_folder, write_json

FORMATS = ("sprout", "llama", "gguf")
DTYPES = ("auto", "float32", "bfloat16", "float16")
OUTTYPES = ("f32", "f16", "q8_0")
SOURCE_FILE = "exported_from.json"  # it lets a push tell another format of the same model from another model
WEIGHT_FILES = ["*model*.safetensors", "model.gguf"]

_SHARED_FIELDS = """vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads
    max_position_embeddings rope_parameters rms_norm_eps tie_word_embeddings bos_token_id eos_token_id pad_token_id"""


def export(name: str, out: Path, format: str = "sprout", half: bool = False, dtype: str | None = None) -> Path:
    """Write the model to the Transformers folder `out`, with any adapter merged."""
    if dtype and half:
        raise SproutError("--dtype cannot be used with --half")
    with staged_folder(out) as staging:
        model, tokenizer = _load(name, as_llama=format == "llama")
        if dtype:  # cast after loading, so that an adapter is merged in float32
            model.to((load_config(name).dtype or torch.float32) if dtype == "auto" else getattr(torch, dtype))
        for tensor, weight in (model.half() if half else model).named_parameters():
            require_finite(tensor, weight, str(weight.dtype).removeprefix("torch."))
        model.save_pretrained(staging)
        _record_source(name, staging)
        if trained_rows_file(name).is_file():  # so that no later run holds those rows out
            shutil.copyfile(trained_rows_file(name), staging / TRAINED_FILE)
        if half:  # stored in half the space, but still loaded as float32, which a CPU runs far faster
            model.config.dtype = "float32"
            model.config.save_pretrained(staging)
        tokenizer.save_pretrained(staging)
    return out


def export_gguf(name: str, out: Path, outtype: str) -> tuple[Path, Path | None]:
    """Write `out`, a .gguf file or a folder for `model.gguf`. Return that file, and its Modelfile if one is written."""
    task = load_task(name)

    def write(path: Path, final_name: str) -> str:
        try:
            require_gguf_form(config := load_config(name))
            model, tokenizer = _load(name, as_llama=config.model_type == "sprout")
            write_gguf(model, tokenizer, path, outtype, task.has_one_answer)
        except NoGGUFForm as feature:
            raise SproutError(
                f"GGUF export does not cover {feature}; run `sprout export {shlex.quote(str(name))} merged`, and then "
                f"llama.cpp's `python convert_hf_to_gguf.py merged --outfile model.gguf --outtype {outtype}`"
            ) from None
        return modelfile(model, tokenizer, final_name, task)

    if out.suffix != ".gguf":
        with staged_folder(out) as staging:
            write_modelfile(staging / "Modelfile", write(staging / "model.gguf", "model.gguf"))
            _record_source(name, staging)
        return out / "model.gguf", out / "Modelfile"
    require_replaceable_file(out, is_ours=lambda path: False, inputs=())
    with staged_file(out) as staging:
        text = write(staging, out.name)
    beside = out.with_suffix(".Modelfile")
    return out, beside if write_modelfile(beside, text) else None


def source_weights(folder: Path) -> list[str]:
    """Return the hashes of the weight files that `folder` was exported from, or else of its own."""
    if (folder / SOURCE_FILE).is_file():
        return read_json(folder / SOURCE_FILE)["weights_sha256"]
    return [sha256_of(path) for path in sorted(path for pattern in WEIGHT_FILES for path in folder.glob(pattern))]


def _record_source(name: str, export: Path) -> None:
    """Give the folder `export` the task of the model `name`, and the hashes of its weights."""
    if (task := load_task(name)) != Task():
        save_task(task, export)
    location = locate(name)
    config = cached_file(location, ADAPTER_CONFIG if has_file(location, ADAPTER_CONFIG) else "config.json")
    if hashes := source_weights(Path(str(config)).parent):
        write_json(export / SOURCE_FILE, {"weights_sha256": hashes})


def _load(name: str, as_llama: bool) -> tuple[PreTrainedModel, PreTrainedTokenizerBase]:
    merged, tokenizer = load_model(name, device="cpu", dequantize=True)
    model = without_peft(merged)
    if as_llama and model.config.model_type != "llama":
        return _as_llama(name, model), stock_tokenizer(tokenizer)
    return model, tokenizer


def _as_llama(name: str, model: PreTrainedModel) -> LlamaForCausalLM:
    if model.config.model_type != "sprout":
        raise SproutError(
            f"{name} is a {model.config.model_type} model, which has no Llama form here; leave out --format"
        )
    if model.config.position_embedding_type != "rope":
        raise SproutError(f"{name} has learned positions, which have no Llama form; export it with --format sprout")
    llama = LlamaForCausalLM(LlamaConfig(**{field: getattr(model.config, field) for field in _SHARED_FIELDS.split()}))
    llama.load_state_dict(model.state_dict())
    llama.generation_config = model.generation_config
    return llama


def stock_tokenizer(tokenizer: PreTrainedTokenizerBase) -> TokenizersBackend:
    """Return the tokenizer as a class of Transformers, which loads without this package."""
    settings = ("eos_token", "pad_token", "chat_template", "model_max_length", "padding_side", "model_input_names")
    return TokenizersBackend(
        tokenizer_object=tokenizer.backend_tokenizer, **{name: getattr(tokenizer, name) for name in settings}
    )
