"""Export a model as a Transformers folder, or as a GGUF file with a Modelfile for Ollama.

An adapter is first merged into its full-precision base.
"""

import shlex
import shutil
from pathlib import Path

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase
from transformers.utils import cached_file

from sprout_hf.errors import SproutError
from sprout_hf.hub.llama import stock_tokenizer, to_llama
from sprout_hf.hub.uploads import SOURCE_FILE, source_weights
from sprout_hf.loading.configs import load_config
from sprout_hf.loading.inspection import without_peft
from sprout_hf.loading.models import load_model
from sprout_hf.loading.names import TRAINED_FILE, has_file, locate
from sprout_hf.loading.registration import ADAPTER_CONFIG
from sprout_hf.storage import staged_file, write_json
from sprout_hf.tasks.definition.files import load_task, save_task, trained_rows_file
from sprout_hf.tasks.definition.task import Task
from sprout_hf.tasks.serving.gguf_files import NoGGUFForm, require_finite, require_gguf_form, write_gguf
from sprout_hf.tasks.serving.ollama import modelfile, write_modelfile
from sprout_hf.utils.outputs import require_replaceable_file, staged_folder

FORMATS = ("sprout", "llama", "gguf")
DTYPES = ("auto", "float32", "bfloat16", "float16")
OUTTYPES = ("f32", "f16", "q8_0")


def export(name: str, out: Path, format: str = "sprout", half: bool = False, dtype: str | None = None) -> Path:
    """Write the model to the Transformers folder `out`, with any adapter merged."""
    if dtype and half:
        raise SproutError("--dtype cannot be used with --half")
    with staged_folder(out) as staging:
        model, tokenizer = _load(name, as_llama=format == "llama")
        if dtype:  # cast after loading, so that an adapter is merged in float32
            model.to((load_config(name).dtype or torch.float32) if dtype == "auto" else getattr(torch, dtype))
        if half:
            model.half()
        for tensor, weight in model.named_parameters():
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
            config = load_config(name)
            require_gguf_form(config)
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


def _record_source(name: str, export: Path) -> None:
    """Give the folder `export` the task of the model `name`, and the hashes of its weights."""
    task = load_task(name)
    if task != Task():
        save_task(task, export)
    location = locate(name)
    config = cached_file(location, ADAPTER_CONFIG if has_file(location, ADAPTER_CONFIG) else "config.json")
    hashes = source_weights(Path(str(config)).parent)
    if hashes:
        write_json(export / SOURCE_FILE, {"weights_sha256": hashes})


def _load(name: str, as_llama: bool) -> tuple[PreTrainedModel, PreTrainedTokenizerBase]:
    merged, tokenizer = load_model(name, device="cpu", dequantize=True)
    model = without_peft(merged)
    if as_llama and model.config.model_type != "llama":
        return to_llama(name, model), stock_tokenizer(tokenizer)
    return model, tokenizer
