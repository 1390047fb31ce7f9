import os
import shutil
from pathlib import Path

import pytest
import torch
from helpers import sprout
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM


@pytest.mark.parametrize("source", ["bundle-rope", "checkpoint-learned/ckpt.pt"])
def test_converted_models_give_the_originals_answers(outside, source):
    sprout("convert", outside / "fixtures" / source, "out")
    model = AutoModelForCausalLM.from_pretrained("out")
    expected = load_file(outside / "fixtures" / f"{source.split('/')[0]}.expected.safetensors")
    ids, greedy = expected["input_ids"].long(), expected["greedy"].long().view(1, -1)
    output = model(ids, labels=ids)
    torch.testing.assert_close(output.logits, expected["logits"], atol=1e-4, rtol=0)
    assert output.loss.item() == pytest.approx(expected["loss"].item(), abs=1e-5)
    assert torch.equal(model.generate(greedy[:, :12], max_new_tokens=40, eos_token_id=None), greedy)


@pytest.mark.parametrize(
    ("source", "file", "cause"),
    [
        ("bundle-rope", "model.safetensors", "checksum"),
        ("bundle-rope", "tokenizer.model", "checksum"),
        ("bundle-rope", "config.json", "cannot read"),
        ("checkpoint-learned/ckpt.pt", "ckpt.pt", "damaged"),
        ("checkpoint-learned/ckpt.pt", "tokenizer.model", "fingerprints differ"),
    ],
)
def test_damaged_files_are_refused(outside, refused, source, file, cause):
    folder = Path(source.split("/")[0])
    folder.mkdir()
    for path in (outside / "fixtures" / folder).iterdir():
        shutil.copyfile(path, folder / path.name)
    (folder / file).write_bytes((folder / file).read_bytes()[:500])
    assert cause in refused("convert", source, "out")
    assert list(Path().iterdir()) == [folder]


def test_a_checkpoint_cannot_run_code(refused):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, ("ran",)

    torch.save({"model": MakesAFolder()}, "ckpt.pt")
    assert "not safe to load" in refused("convert", "ckpt.pt", "out")
    assert not Path("ran").exists()


def test_other_bad_sources(refused):
    assert "no such file" in refused("convert", "missing.pt", "out")
    Path("tokenizer.model").write_text("1 2\n3 900\n")
    assert "merge 2 uses an id" in refused("convert", "tokenizer.model", "out")
    torch.save({"weights": 1}, "other.pt")
    assert "not a Sprout checkpoint" in refused("convert", "other.pt", "out")
