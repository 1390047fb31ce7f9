"""What import-linter's layers cannot say about the imports."""

import subprocess
import sys

import grimp
import pytest


def test_no_file_imports_itself_through_others():
    graph = grimp.build_graph("sprout_hf", cache_dir=None, exclude_type_checking_imports=True)
    cycles = [
        (module, other)
        for module in graph.modules
        for other in graph.find_modules_directly_imported_by(module)
        if graph.chain_exists(importer=other, imported=module)
    ]
    assert len(graph.modules) > 100 and cycles == []


@pytest.mark.long
def test_the_sft_trainer_loads_no_reader_and_no_optional_part():
    code = "import sys; from sprout_hf import SproutSFTTrainer; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    parts = {name.split(".")[1] for name in loaded if name.startswith("sprout_hf.")}
    assert "trainers" in parts and parts.isdisjoint({"data", "tasks", "stories", "tinker"})
