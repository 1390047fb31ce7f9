"""What `import sprout_hf` gives to stock Transformers, PEFT and TRL."""

import shutil
from pathlib import Path

import pytest
import torch
import trl
from helpers import WITHOUT_PACKAGE, chat_rows, logits_of, python, sprout, uneven_pairs
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, pipeline

from sprout_hf import SproutForCausalLM, nano_path


@pytest.mark.long
def test_the_default_lora_run_opens_with_stock_calls_after_it_has_moved():
    sprout("sft", use_peft=True, output_dir="out", learning_rate=1e-2, max_steps=2)
    shutil.move("out", "moved")
    base = AutoModelForCausalLM.from_pretrained(nano_path())
    before, expected = logits_of(base), logits_of(PeftModel.from_pretrained(base, "moved"))
    assert not torch.allclose(before, expected, atol=0.1)
    for load in (
        AutoModelForCausalLM.from_pretrained,
        SproutForCausalLM.from_pretrained,
        lambda name: pipeline("text-generation", name).model,
    ):
        torch.testing.assert_close(logits_of(load("moved")), expected)

    loading = "print(M.from_pretrained('moved')(torch.arange(5, 45)[None]).logits.sum().item())"
    theirs = "import torch; from transformers import AutoModelForCausalLM as M"
    for imports in (f"import sprout_hf; {theirs}", f"{theirs}; import sprout_hf"):
        assert float(python(f"{imports}; {loading}")) == pytest.approx(expected.sum().item(), rel=1e-4)


def test_lora_has_default_targets(tiny):
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(tiny), LoraConfig())
    assert {name.split(".")[-4] for name, p in model.named_parameters() if p.requires_grad} == {"q_proj", "v_proj"}


@pytest.mark.long
def test_trls_reward_trainer_teaches_a_preference(tiny, tokenizer):
    pairs = [
        pair | {"chosen": pair["chosen"][:40] + "!", "rejected": pair["rejected"][:40] + "?"}
        for pair in uneven_pairs(72)
    ]
    args = trl.RewardConfig("out", use_cpu=True, bf16=False, learning_rate=3e-3, num_train_epochs=4, disable_tqdm=True)
    trainer = trl.RewardTrainer(str(tiny), args, train_dataset=chat_rows(pairs[:64]))
    trainer.train()
    trainer.save_model("final")
    model = AutoModelForSequenceClassification.from_pretrained("final")
    for row in chat_rows(pairs[64:]):
        sides = [row["prompt"] + row[side] for side in ("chosen", "rejected")]
        together = model(**tokenizer.apply_chat_template(sides, padding=True, return_tensors="pt")).logits[:, 0]
        alone = [model(**tokenizer.apply_chat_template(side, return_tensors="pt")).logits.item() for side in sides]
        assert alone[0] > alone[1] and together.tolist() == pytest.approx(alone, abs=1e-3)
    code = "from transformers import AutoModelForSequenceClassification as M\n"
    code += "print(M.from_pretrained('final', trust_remote_code=True).score.weight.sum().item())"
    assert float(python(WITHOUT_PACKAGE + code)) == pytest.approx(model.score.weight.sum().item())


@pytest.mark.long
def test_the_library_reads_no_arguments_and_leaves_the_process_alone(tiny):
    Path("program.py").write_text(f"""
import ctypes, os, sys
import torch, transformers, trl.trainer.sft_trainer, peft

class Watched(list):
    def __getitem__(self, index):
        assert "sprout_hf" not in sys._getframe(1).f_code.co_filename
        return super().__getitem__(index)

class Libc(ctypes.CDLL):
    def __getattr__(self, name):
        assert name != "mallopt"
        return super().__getattr__(name)

sys.argv, ctypes.CDLL = Watched(["sprout"]), Libc
torch.set_num_threads(4)
import sprout_hf
list(sprout_hf.finetune({str(tiny)!r}, [{{"prompt": "a", "completion": "b" * n}} for n in range(1, 9)], epochs=1))
print(torch.get_num_threads(), "ONEDNN_PRIMITIVE_CACHE_CAPACITY" in os.environ)
""")
    code = "import os, runpy; os.environ.pop('ONEDNN_PRIMITIVE_CACHE_CAPACITY', 0); runpy.run_path('program.py')"
    assert python(code).split()[-2:] == ["4", "False"]
