"""Each family in the manual's table trains as stock TRL does, and writes what stock `generate` does."""

import re

import pytest
import torch
import trl
from families import FAMILIES, save_family
from helpers import (
    ROOT,
    assert_same_training,
    chat_rows,
    read_jsonl,
    sprout,
    trained,
    trainer_for,
    uneven_pairs,
    write_jsonl,
)
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer

from sprout_hf.engine import families
from sprout_hf.engine.attention import enable_unpadded
from sprout_hf.engine.layers import has_stock_layers
from sprout_hf.engine.sampler import Sampling, sample
from sprout_hf.trainers.orpo import ORPOConfig, ORPOTrainer

TABLE = ["llama 3", "mistral", "qwen2", "qwen3", "qwen3.5", "gemma3", "smollm3", "lfm2", "granite4"]
SETTINGS = {"max_steps": 2, "per_device_train_batch_size": 4, "optim": "sgd", "learning_rate": 1e-2, "logging_steps": 1}
SETTINGS |= {"lr_scheduler_type": "constant", "warmup_steps": 0, "save_strategy": "no", "disable_tqdm": True}
STOCK = {"use_cpu": True, "bf16": False, "activation_checkpointing": False}
RECIPES = {
    "sft": (trl.SFTTrainer, trl.SFTConfig, {}),
    "dpo": (trl.DPOTrainer, trl.DPOConfig, {}),
    "orpo": (ORPOTrainer, ORPOConfig, {}),
    "kto": (trl.KTOTrainer, trl.KTOConfig, {"desirable_weight": 1.5}),
    "grpo": (
        trl.GRPOTrainer,
        trl.GRPOConfig,
        {"num_generations": 2, "max_completion_length": 12, "shuffle_dataset": False},
    ),
}


@pytest.fixture(scope="module", params=TABLE)
def family(request, tmp_path_factory):
    return str(save_family(request.param, tmp_path_factory.mktemp("family")))


def variety(completion_ids, **_):
    return [float(sum(ids) % 97) for ids in completion_ids]


def rows_for(method):
    pairs = chat_rows(uneven_pairs(4))
    if method in ("dpo", "orpo"):
        return pairs
    rows = pairs.remove_columns("rejected").rename_column("chosen", "completion")
    return {"sft": rows, "kto": rows.add_column("label", [True, False] * 2), "grpo": rows.select_columns("prompt")}[
        method
    ]


def assert_like_stock(family, method, lora, **only_ours):
    """Stock TRL gets the recipe's unpacked tokens, or for GRPO its completions."""
    cls, config, settings = RECIPES[method]
    settings, rows = SETTINGS | settings, rows_for(method)
    own = {"orpo": {"completion_only_loss": False}, "grpo": {"reward": [variety]}}.get(method, {})
    ours, _ = trainer_for(method, family, rows, {"use_peft": lora}, **settings | own | only_ours)
    more = {"peft_config": LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")} if lora else {}
    more |= {"reward_funcs": variety} if method == "grpo" else {}
    tokenizer = AutoTokenizer.from_pretrained(family)
    tokenizer.pad_token = tokenizer.eos_token
    model = AutoModelForCausalLM.from_pretrained(family)
    if getattr(model.config, "num_local_experts", None) == 0:  # an older TRL fails on the routers that it lacks
        model.config.router_aux_loss_coef = 0.0
    stock = cls(model, args=config("out", **STOCK | settings), train_dataset=rows, processing_class=tokenizer, **more)
    stock.model.load_state_dict(ours.model.state_dict())
    if method == "grpo":
        made, roll_out = [], ours.rollout_func
        ours.rollout_func = lambda *arguments: made.append(roll_out(*arguments)) or made[-1]
        stock.rollout_func = lambda prompts, trainer: made.pop(0)
    else:
        stock.train_dataset = trainer_for(method, family, rows, **settings | own)[0].train_dataset
    results = [
        ([{"loss": line["loss"]} for line in log[:2]], gradients) for log, gradients in map(trained, (ours, stock))
    ]
    assert_same_training(*results)
    return ours


@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
@pytest.mark.parametrize("method", ["sft", *(pytest.param(name, marks=pytest.mark.long) for name in list(RECIPES)[1:])])
def test_a_recipe_has_stock_trls_loss_and_gradients(family, method, lora):
    assert assert_like_stock(family, method, lora).patch.fallback_reason is None


@pytest.mark.parametrize("fast_path", [True, False])
def test_packed_rows_train_as_unpacked_ones(family, fast_path, monkeypatch):
    if not fast_path:  # as on a GPU
        monkeypatch.setattr("sprout_hf.trainers.patching.is_on_cpu", lambda model: False)
    assert len(assert_like_stock(family, "sft", fast_path, packing=True).train_dataset) < 4


@pytest.mark.long
def test_grpo_with_a_reference_model_starts_at_no_distance_from_it(family):
    settings = SETTINGS | RECIPES["grpo"][2]
    log, _ = trained(trainer_for("grpo", family, rows_for("grpo"), reward=[variety], beta=0.1, **settings)[0])
    assert log[0]["kl"] == pytest.approx(0, abs=1e-6) and log[1]["kl"] > 0


def test_the_head_sees_only_scored_positions(family):
    trainer, _ = trainer_for("sft", family, rows_for("sft"))
    rows, seen = list(trainer.train_dataset), []
    trainer.model.lm_head.register_forward_hook(lambda module, inputs, output: seen.append(len(output)))
    trainer.accumulate(trainer.model, [rows])
    labels, tokens = (sum(value != skipped for row in rows for value in row["labels"]) for skipped in (-100, None))
    assert labels <= sum(seen) < min(labels + 64 * len(seen), tokens + 64)  # `pad_rows` may round each call up


@pytest.mark.parametrize("penalty", [1.0, 1.3])
def test_a_batch_is_answered_as_generate_answers_each_row(family, penalty):
    model, batches = AutoModelForCausalLM.from_pretrained(family), []
    model.generation_config.repetition_penalty = penalty
    prompts = [[*range(300, 330), *range(start, start + length)] for start, length in ((5, 40), (60, 1), (70, 9))] * 2
    expected = [
        model.generate(torch.tensor([p]), max_new_tokens=14, do_sample=False, eos_token_id=None)[0, len(p) :].tolist()
        for p in prompts
    ]
    stop = expected[1][5]  # so that rows leave the batch at different times
    model.lm_head.register_forward_hook(lambda module, inputs, output: batches.append(len(output)))
    written = sample(model, prompts, range(6), Sampling(0, max_new_tokens=14, batch_size=4), {stop})
    assert [own.tokens for own in written] == [own[: own.index(stop) + 1] if stop in own else own for own in expected]
    assert max(batches) == 4


def test_a_run_predicts_and_exports(family):
    write_jsonl("rows.jsonl", [{"prompt": f"Thing {n}", "completion": ["cat", "rose"][n % 2]} for n in range(24)])
    sprout("sft", model_name_or_path=family, dataset_name="rows.jsonl", use_peft=True, max_steps=2, output_dir="run")
    sprout("export", "run", "merged")
    for name in ("run", "merged"):
        sprout("predict", name, "rows.jsonl", out=f"{name}.jsonl")
    answers = [[row["prediction"] for row in read_jsonl(f"{name}.jsonl")] for name in ("run", "merged")]
    assert answers[0] == answers[1] and set(answers[0]) <= {"cat", "rose"}


def test_the_table_says_what_the_engine_does(family):
    model = AutoModelForCausalLM.from_pretrained(family)
    row = families.FAMILIES[model.config.model_type]
    assert (enable_unpadded(model), has_stock_layers(model)) == (row.unpadded, bool(row.class_prefix))


def test_the_manual_has_the_codes_table():
    lines = []
    for model_type, row in families.FAMILIES.items():
        cells = ["unpadded" if row.unpadded else "padded", "yes" if row.class_prefix else "no"]
        lines.append(f"| {row.name} | `{model_type}` | {' | '.join(cells)} | {'yes' if row.gguf else 'converter'} |")
    assert re.findall(r"(?m)^\| [^|]+ \| `\w+` \|.*", (ROOT / "docs/models.md").read_text("utf-8"))[1:] == lines
    assert {FAMILIES[name][0] for name in TABLE} == families.FAMILIES.keys() - {"sprout", "granite", "olmo2"}
