import gc
import os
import tempfile
from itertools import cycle
from pathlib import Path

# Before any library reads them: no network, no telemetry, and none of the user's caches or tokens.
os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", HF_UPDATE_DOWNLOAD_COUNTS="0", WANDB_MODE="offline")
os.environ.update(WANDB_ERROR_REPORTING="false", TINKER_TELEMETRY="0")
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # idle threads would spin on the other test worker's core
if not os.environ.get("SPROUT_TEST_HUB"):
    _home = tempfile.TemporaryDirectory(prefix="sprout-tests-")
    os.environ.update(HF_HUB_OFFLINE="1", HF_HOME=_home.name)
    os.environ.pop("HF_TOKEN", None)

import pytest
import torch
from helpers import KINDS, STORIES, sprout, tiny_model
from tickets import tickets, write_csv

from sprout_hf import SproutTokenizer
from sprout_hf.assets import SAMPLE_STORIES


def pytest_collection_finish():
    gc.freeze()  # every run starts with a full collection, which would walk all the libraries


@pytest.fixture(autouse=True)
def _own_working_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def outside():
    """The folder of outside fixtures and real data."""
    if not (folder := os.environ.get("SPROUT_TEST_DATA")):
        pytest.skip("set SPROUT_TEST_DATA")
    return Path(folder)


@pytest.fixture(scope="session")
def tokenizer():
    return SproutTokenizer.from_texts([*STORIES, "Write a short story.\nWords:"] * 2, vocab_size=800, context=256)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory, tokenizer):
    """The folder of a small model with random weights."""
    folder = tmp_path_factory.mktemp("models") / "tiny"
    tiny_model(len(tokenizer)).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def tuned(tmp_path_factory, tiny):
    """The folder of a run that has taught `tiny` to write and stop."""
    folder = tmp_path_factory.mktemp("models") / "tuned"
    sprout("sft", model_name_or_path=tiny, dataset_name=SAMPLE_STORIES, output_dir=folder, max_steps=120,
           learning_rate=1e-2, per_device_train_batch_size=4, draws=10, validation_fraction=0.1)  # fmt: skip
    return folder


@pytest.fixture(scope="session")
def adapter(tmp_path_factory, tuned):
    folder = tmp_path_factory.mktemp("models") / "adapter"
    sprout("sft", model_name_or_path=tuned, output_dir=folder, max_steps=4, learning_rate=1e-2, use_peft=True, lora_r=4)
    return folder


@pytest.fixture(scope="session")
def labeller(tmp_path_factory, tiny):
    """The folder of a run that labels most rows of its `data.csv`, which lies beside it."""
    folder = tmp_path_factory.mktemp("models")
    rows = [f"{n},The {word} {n},{kind}" for n, (word, kind) in zip(range(40), cycle(KINDS.items()))]
    (folder / "data.csv").write_text("\n".join(["ID,Thing,Kind", *rows]))
    sprout("sft", model_name_or_path=tiny, dataset_name=folder / "data.csv", columns="prompt=Thing,completion=Kind",
           output_dir=folder / "labeller", learning_rate=1e-2, max_steps=60)  # fmt: skip
    return folder / "labeller"


@pytest.fixture(params=[1, 2], ids=["one thread", "two workers"])
def threads(request):
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield request.param
    torch.set_num_threads(before)


@pytest.fixture
def refused(capsys):
    """Run a command that must end with status 2 and one line, and return that line."""

    def run(*words, **flags):
        capsys.readouterr()
        with pytest.raises(SystemExit) as exit:
            sprout(*words, **flags)
        errors = [
            line
            for line in capsys.readouterr().err.splitlines()
            if not line.startswith(("Dropped", "Note: ", "The fast path"))
        ]
        assert exit.value.code == 2
        assert len(errors) == 1 and errors[0].startswith("error: "), errors
        return errors[0]

    return run


@pytest.fixture(scope="session")
def january(tmp_path_factory, tiny):
    """The folder of a run that tags most tickets of its `january.csv`, which lies beside it."""
    folder = tmp_path_factory.mktemp("models")
    rows = tickets(200)
    for row in rows[::10]:
        row |= {"body": " ".join(row["body"].split()[:3]), "tags": []}
    sprout("sft", model_name_or_path=tiny, dataset_name=write_csv(folder / "january.csv", rows), max_steps=400,
           columns="prompt=body,completion=tags", output_dir=folder / "january", learning_rate=5e-3)  # fmt: skip
    return folder / "january"
