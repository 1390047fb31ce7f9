import ast
import re
import runpy
import sys
import tomllib
from importlib.metadata import packages_distributions

import pytest
from helpers import ROOT, posix_only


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


def test_every_folder_is_packaged():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    folders = {".".join(path.parent.relative_to(ROOT).parts) for path in ROOT.glob("sprout_hf/**/__init__.py")}
    assert set(listed) == folders | {"sprout_hf.recipes"}


@posix_only
@pytest.mark.parametrize("path", sorted(ROOT.glob("benchmarks/**/*.py")), ids=lambda path: path.stem)
def test_a_benchmark_finds_what_it_imports(path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    monkeypatch.syspath_prepend(path.parent)
    assert any(map(callable, runpy.run_path(str(path)).values()))
