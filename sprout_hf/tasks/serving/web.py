"""Write the static files with which a browser runs an exported model, and push them as a Space."""

import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path

from huggingface_hub import SpaceCardData
from jinja2 import Environment, FileSystemLoader

from sprout_hf.errors import as_sprout_error
from sprout_hf.hub.push import copy_matching
from sprout_hf.hub.uploads import CARD, REQUEST_FILE, HubRepo, announce_upload
from sprout_hf.storage import write_text
from sprout_hf.tasks.definition.tags import NO_TAGS
from sprout_hf.tasks.definition.task import Task
from sprout_hf.tasks.serving.request import PromptLayout, slot

_PAGE = Path(__file__).with_name("page")
_FILES = [CARD, "index.html", "page.js", "wllama/*", "model.gguf", REQUEST_FILE]
# With these headers, a browser lets WebAssembly use several threads.
_HEADERS = {
    "cross-origin-embedder-policy": "require-corp",
    "cross-origin-opener-policy": "same-origin",
    "cross-origin-resource-policy": "cross-origin",
}


def write_page(
    folder: Path, title: str, task: Task, layout: PromptLayout, context: int, wllama: Mapping[str, bytes]
) -> None:
    """Add the page, its script, wllama and a Space's card to the `folder` that holds `model.gguf`."""
    size = (folder / "model.gguf").stat().st_size
    settings = {
        "messages": layout.messages,
        "slots": [slot(index) for index in range(len(layout.inputs))],
        "kind": task.kind,
        "tagSeparator": task.tags[0].separator if task.kind == "tags" else None,
        "noTags": NO_TAGS,
        "context": context,
        "bytes": size,
    }
    template = Environment(loader=FileSystemLoader(_PAGE), autoescape=True).get_template("index.html.jinja")
    page = template.render(title=title, layout=layout, size=size, settings=settings)
    write_text(folder / "index.html", page)
    shutil.copyfile(_PAGE / "page.js", folder / "page.js")
    (folder / "wllama").mkdir()
    for name, content in wllama.items():
        (folder / "wllama" / name).write_bytes(content)
    card = SpaceCardData(title=title, sdk="static", custom_headers=_HEADERS).to_yaml()
    write_text(
        folder / "README.md", f"---\n{card}\n---\n\nThis page runs a small model in your browser, with wllama.\n"
    )


def is_page(folder: Path) -> bool:
    return (folder / "index.html").is_file() and (folder / "model.gguf").is_file()


def push_page(folder: Path, space: HubRepo) -> str:
    """Upload only the exported files of `folder`, and return a message that says where they went."""
    announce_upload(space, "the whole model, the names of its inputs, and any labels, schema, tools and system prompt")
    with tempfile.TemporaryDirectory(prefix="sprout-") as staging, as_sprout_error(f"cannot upload to {space.repo}"):
        copy_matching(folder, Path(staging), _FILES)
        address = space.upload(Path(staging), _FILES)
    return f"Uploaded to {space}: {address}"
