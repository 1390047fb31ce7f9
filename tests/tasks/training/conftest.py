import pytest
from families import save_family
from helpers import sprout, write_jsonl
from shop import shop_rows
from transformers import AutoModelForCausalLM


@pytest.fixture(scope="session")
def shop(tmp_path_factory):
    """Returns the LoRA run on a kind of the shop's tasks. Beside it lie `base` and `KIND.jsonl`."""
    folder = tmp_path_factory.mktemp("shop")
    base = save_family("qwen2", folder / "base", initializer_range=0.1, max_position_embeddings=2048)
    model = AutoModelForCausalLM.from_pretrained(base)
    model.model.norm.weight.data.fill_(3)  # LoRA leaves the head alone, whose logits are too small to be certain
    model.save_pretrained(base)

    def run(kind):
        if not (folder / kind).exists():
            data = write_jsonl(folder / f"{kind}.jsonl", shop_rows(kind))
            sprout("sft", model_name_or_path=base, dataset_name=data, output_dir=folder / kind, use_peft=True,
                   learning_rate=3e-3, max_steps=80 if kind == "labels" else 200, validation_fraction=0.08)  # fmt: skip
        return folder / kind

    return run
