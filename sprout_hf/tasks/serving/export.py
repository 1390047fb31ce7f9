"""Export a model as a Transformers folder, as a GGUF file with what a server needs, or as a web page."""

import logging
import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from sprout_hf.errors import SproutError
from sprout_hf.hub.uploads import REQUEST_FILE
from sprout_hf.loading.inspection import context_length
from sprout_hf.loading.models import load_tokenizer
from sprout_hf.storage import staged_file
from sprout_hf.tasks.definition.task import Task
from sprout_hf.tasks.runs.trained_rows import VALIDATION_FILE
from sprout_hf.tasks.serving.folders import export_folder, record_source
from sprout_hf.tasks.serving.gguf_export import GGUFExport
from sprout_hf.tasks.serving.ollama import modelfile, write_modelfile
from sprout_hf.tasks.serving.request import PromptLayout
from sprout_hf.tasks.serving.web import write_page
from sprout_hf.tasks.serving.wllama import wllama_files
from sprout_hf.utils.in_memory import NameOrData
from sprout_hf.utils.options import option
from sprout_hf.utils.outputs import require_replaceable_file, staged_folder

logger = logging.getLogger(__name__)

_SERVER = "http://127.0.0.1:8080/v1"
_PAGE_CONTEXT = 4096  # a browser reserves memory for all of it


@dataclass(frozen=True)
class ExportOptions:
    format: Literal["sprout", "llama", "gguf", "web"] | None = option(
        None, "sprout (the default: its own class), llama, gguf, or web for a page that runs it in a browser."
    )
    half: bool = option(False, "Store the weights in float16.")
    dtype: Literal["auto", "float32", "bfloat16", "float16"] | None = option(
        None, "The weights' type: float32, or with auto, the base's own."
    )
    outtype: Literal["f32", "f16", "q8_0", "q5_0", "q4_0", "auto"] | None = option(
        None, "A GGUF file's type. auto is the smallest that keeps the answers. By default f32, and auto for the web."
    )
    prompts: NameOrData | None = option(
        None, "Rows to check a GGUF file's rounded weights on, with or without answers. By default the held-out rows."
    )
    wllama: str | None = option(None, "For the web: the folder of an installed wllama, in place of a download.")


def export_model(name: str, out: Path, options: ExportOptions, task: Task, layout: PromptLayout) -> None:
    """Write the model `name` to `out`, and say how to use the result. `layout` is that of the `task`'s prompts."""
    format = options.format or ("gguf" if out.suffix == ".gguf" or options.outtype else "sprout")
    if options.wllama and format != "web":
        raise SproutError("--wllama is for --format web")
    if format in ("sprout", "llama"):
        if options.outtype:
            raise SproutError("--outtype is for GGUF; a folder takes --dtype")
        if options.prompts is not None:
            raise SproutError("--prompts is for checking a GGUF file, and has no use for a folder")
        logger.info("Wrote %s", export_folder(name, out, format, options.half, options.dtype))
        return
    if options.dtype or (options.half and options.outtype):
        raise SproutError("give a GGUF's type with --outtype alone")
    outtype = options.outtype or ("f16" if options.half else "auto" if format == "web" else "f32")
    if options.prompts is not None and outtype == "f32":
        raise SproutError("--prompts checks rounded weights, and f32 rounds none; give another --outtype")
    gguf = GGUFExport(name, task, layout, outtype, options.prompts)
    if format == "web":
        _export_page(gguf, out, Path(options.wllama).expanduser() if options.wllama else None)
    else:
        _export_gguf(gguf, out)
    if task.max_prompt_tokens:
        logger.warning(
            "Note: sprout shortens this model's prompts to %s tokens, and llama.cpp reads them whole.",
            f"{task.max_prompt_tokens:,}",
        )


def _export_gguf(gguf: GGUFExport, out: Path) -> None:
    """Write `out`, a .gguf file or a folder for `model.gguf`, with a Modelfile and a request beside the weights."""
    if out.suffix == ".gguf":
        weights, ollama, request = out, out.with_suffix(".Modelfile"), out.with_suffix(".request.json")
        require_replaceable_file(out, is_ours=lambda path: False, inputs=())
        with staged_file(out) as staging:
            gguf.write(staging)
            text = modelfile(gguf.model, gguf.tokenizer, weights.name, gguf.task)
        has_modelfile, has_request = write_modelfile(ollama, text), gguf.write_request(request)
    else:
        weights, ollama, request = out / "model.gguf", out / "Modelfile", out / REQUEST_FILE
        with staged_folder(out) as staging:
            gguf.write(staging / weights.name)
            text = modelfile(gguf.model, gguf.tokenizer, weights.name, gguf.task)
            has_modelfile = write_modelfile(staging / ollama.name, text)
            has_request = gguf.write_request(staging / request.name)
            record_source(gguf.name, staging)

    logger.info("Wrote %s", gguf.describe(weights))
    if has_modelfile:
        logger.info(
            "To run it in Ollama: ollama create my-model -f %s && ollama run my-model", shlex.quote(str(ollama))
        )
    logger.info("To serve it with llama.cpp: llama-server --jinja --port 8080 -m %s", shlex.quote(str(weights)))
    if has_request:
        logger.info("To ask that server: curl %s/chat/completions -d %s", _SERVER, shlex.quote(f"@{request}"))
    rows = Path(gguf.name, VALIDATION_FILE)
    compare = ["sprout", "evaluate", gguf.name, weights.stem, "--base_url", _SERVER, "--prompts"]
    compare.append(str(rows) if rows.is_file() else "YOUR_TEST_FILE")
    logger.info("To check that it answers as the model does: %s", shlex.join(compare))


def _export_page(gguf: GGUFExport, out: Path, wllama_package: Path | None) -> None:
    if not load_tokenizer(gguf.name).chat_template:
        raise SproutError(
            f"{gguf.name} has no chat template, so a page cannot ask it anything; export an instruct model"
        )
    with staged_folder(out) as staging:
        wllama = wllama_files(wllama_package)
        gguf.write(staging / "model.gguf")
        gguf.write_request(staging / REQUEST_FILE)
        context = min(_PAGE_CONTEXT, context_length(gguf.model.config))
        write_page(staging, Path(gguf.name).resolve().name, gguf.task, gguf.layout, context, wllama)
    folder = shlex.quote(str(out))
    logger.info("Wrote a page that runs %s", gguf.describe(out / "model.gguf"))
    logger.info("To look at it, run this and open http://127.0.0.1:8000")
    logger.info("  python -m http.server 8000 --bind 127.0.0.1 --directory %s", folder)
    logger.info("To put it in a private Space on the Hub: sprout push %s YOUR_NAME/my-page", folder)
