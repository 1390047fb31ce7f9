import ast
import re
import runpy
import shutil
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path
from pkgutil import resolve_name

import pytest
from helpers import ROOT, posix_only, python


def normal(name):
    return re.match(r"[\w.-]+", name)[0].lower().replace("_", "-")


def test_every_imported_package_is_declared():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = [own for name, listed in project["optional-dependencies"].items() if name != "dev" for own in listed]
    declared, imported = set(map(normal, project["dependencies"] + extras)), set()
    for path in [*ROOT.glob("sprout_hf/**/*.py"), *ROOT.glob("recipes/*.py")]:
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                imported |= {alias.name.partition(".")[0] for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and not node.level:
                imported.add(node.module.partition(".")[0])
    owners = packages_distributions()
    outside = imported - sys.stdlib_module_names - {"sprout_hf"}
    assert "yaml" in outside and not {
        name for name in outside if not declared & set(map(normal, owners.get(name, [name])))
    }


def test_a_built_package_has_every_file_of_the_source():
    for folder in ("sprout_hf", "recipes"):
        shutil.copytree(ROOT / folder, folder, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
    for file in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / file, file)
    expected = {path for path in Path("sprout_hf").rglob("*") if path.is_file()}
    expected |= {"sprout_hf" / path for path in Path("recipes").rglob("*") if path.is_file()}
    python("from setuptools import setup; setup()", "build_py", "--build-lib", "built")
    assert {path.relative_to("built") for path in Path("built").rglob("*") if path.is_file()} == expected


@posix_only
@pytest.mark.parametrize("path", sorted(ROOT.glob("benchmarks/**/*.py")), ids=lambda path: path.stem)
def test_a_benchmark_finds_what_it_imports(path, monkeypatch):
    """That includes the imports inside its functions, which loading it would not reach."""
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    monkeypatch.syspath_prepend(path.parent)
    runpy.run_path(str(path))
    imports = [node for node in ast.walk(ast.parse(path.read_bytes())) if isinstance(node, ast.ImportFrom)]
    names = [f"{node.module}.{alias.name}" for node in imports for alias in node.names]
    assert [name for name in names if name.startswith("sprout_hf") and resolve_name(name) is None] == []


@posix_only
def test_the_baselines_benchmark_scores_tags_as_tags(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    for split in ("train", "test"):
        shutil.copy(ROOT / "examples/tickets-january.csv", f"{split}.csv")
    lines = runpy.run_path(str(ROOT / "benchmarks/baselines.py"))["measure"]("hotel-tags", Path())
    # Each test row is a training row, so the nearest one has all of its tags.
    assert {line[1]: line[3] for line in lines} == dict.fromkeys(["tag F1", "macro F1", "all tags right"], "100.0%")
