"""The manual's commands and Python blocks run as they are written, and its links lead somewhere."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import ROOT, posix_only, python

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("model_cards/*.md")])
FENCED = r"(?ms)^```(\w+)\n(.*?)^```$"


def runnable(page, language):
    """A block whose first line says what it needs is left out, and so is `make`, which runs this test."""
    skipped = ("# Needs", "# Runs until", "make ")
    skipped += () if os.environ.get("SPROUT_TEST_HUB") else ("# Downloads", "# Uses SmolLM2")
    blocks = re.findall(FENCED, page.read_text("utf-8"))
    return [block for kind, block in blocks if kind == language and not block.startswith(skipped)]


@pytest.mark.long
@posix_only
@pytest.mark.parametrize(
    "page", [page for page in PAGES if runnable(page, "sh") or runnable(page, "python")], ids=lambda page: page.stem
)
def test_a_pages_blocks_run_in_a_checkout(page):
    for folder in ("examples", "recipes", "sprout_hf/assets"):
        Path(folder).parent.mkdir(exist_ok=True)
        Path(folder).symlink_to(ROOT / folder)
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {"PATH": path, "PYTHONSAFEPATH": "1"}
    for block in runnable(page, "sh"):
        done = subprocess.run(["sh", "-ec", block], capture_output=True, text=True, env=environment)
        assert done.returncode == 0, block + done.stderr[-2000:]
    if blocks := runnable(page, "python"):
        python("\n".join(blocks), env=environment)


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", re.sub(FENCED, "", page.read_text("utf-8")))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_each_link_leads_to_a_file_and_its_heading(page):
    text = re.sub(r"`[^`\n]*`", "code", re.sub(FENCED, "", page.read_text("utf-8")))
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", text):
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        assert target.exists() and (not anchor or anchor in anchors(target)), link


def test_the_readme_links_every_page():
    readme = (ROOT / "README.md").read_text("utf-8")
    assert [page.name for page in ROOT.glob("docs/*.md") if f"(docs/{page.name})" not in readme] == []
