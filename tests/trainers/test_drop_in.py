"""Under TRL's own config, each trainer gives its parent's losses, metrics, gradients and checkpoints."""

import copy
import logging
from itertools import pairwise
from pathlib import Path

import pytest
import torch
import trl
from datasets import Dataset
from helpers import (
    STORIES,
    assert_same_training,
    assistant,
    chat_rows,
    logits_of,
    needs_newest_trl,
    on_two_ranks,
    tiny_model,
    trained,
    uneven_pairs,
    uneven_rows,
    user,
    weights,
)
from peft import LoraConfig, PromptTuningConfig
from transformers import AutoConfig, AutoModelForCausalLM, EarlyStoppingCallback

from sprout_hf import SproutDPOTrainer, SproutError, SproutORPOTrainer, SproutSFTTrainer, speed_up
from sprout_hf.trainers.orpo import ORPOConfig, ORPOTrainer

DPO_LOSSES = """sigmoid hinge ipo exo_pair nca_pair robust bco_pair sppo_hard aot aot_unpaired apo_zero apo_down
    discopop sft sigmoid_norm udpo""".split()  # noqa: SIM905
SETTINGS = {
    **{"use_cpu": True, "bf16": False, "activation_checkpointing": False, "disable_tqdm": True, "save_strategy": "no"},
    **{"max_steps": 2, "per_device_train_batch_size": 4, "logging_steps": 1, "optim": "sgd", "learning_rate": 1e-2},
    **{"eval_strategy": "steps", "per_device_eval_batch_size": 3},
}
LORA = {"r": 4, "init_lora_weights": False}
CLASSES = {
    "sft": (SproutSFTTrainer, trl.SFTTrainer, trl.SFTConfig),
    "dpo": (SproutDPOTrainer, trl.DPOTrainer, trl.DPOConfig),
    "orpo": (SproutORPOTrainer, ORPOTrainer, ORPOConfig),
}


def build(cls, config, model, rows, settings, more):
    args = config(cls.__name__, **SETTINGS | settings)
    return cls(copy.deepcopy(model), args=args, train_dataset=rows, eval_dataset=rows.take(4), **copy.deepcopy(more))


def compare(method, model, rows=None, more=None, fallback_reason=None, but=(), **settings):
    ours, parent, config = CLASSES[method]
    rows = rows or chat_rows(uneven_rows(11) if method == "sft" else uneven_pairs(11))
    model = str(model) if isinstance(model, Path) else model
    expected = trained(build(parent, config, model, rows, settings, more or {}))
    trainer = speed_up(build(ours, config, model, rows, settings, more or {}), micro_batch_tokens=100)
    assert_same_training(trained(trainer), expected, but)
    assert (
        (fallback_reason in trainer.patch.fallback_reason) if fallback_reason else trainer.patch.fallback_reason is None
    )
    return trainer


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"loss_type": "dft"},
        {"gradient_accumulation_steps": 2},
        {"packing": True, "max_length": 200, "per_device_train_batch_size": 2},
        {"packing": True, "max_length": 64, "packing_strategy": "bfd_split", "pad_to_multiple_of": 48},
        {"packing": True, "max_length": 64, "packing_strategy": "wrapped"},
        pytest.param({"padding_free": True}, marks=needs_newest_trl),
        {"completion_only_loss": False, "max_length": 40},
        {"activation_checkpointing": True},
        {"label_smoothing_factor": 0.1},
    ],
    ids=str,
)
def test_sft(tiny, threads, settings):
    compare("sft", tiny, **settings)


def test_sft_on_every_assistant_turn(tiny):
    rows = uneven_rows(12)
    turns = [[user(row["prompt"]), assistant(row["completion"][:60])] for row in rows]
    chats = Dataset.from_list([{"messages": one + other} for one, other in pairwise(turns)])
    compare("sft", tiny, chats, assistant_only_loss=True)


def test_sft_on_plain_text_with_learned_positions_and_a_collator_that_pads_on_the_left(tokenizer):
    def collator(rows):
        batch = tokenizer.pad(
            [{"input_ids": row["input_ids"]} for row in rows], padding_side="left", return_tensors="pt"
        )
        return {**batch, "labels": batch["input_ids"].masked_fill(batch["attention_mask"].cumsum(1) < 2, -100)}

    rows = Dataset.from_dict({"text": [story[: 40 + 30 * index] for index, story in enumerate(STORIES[:9])]})
    model = tiny_model(len(tokenizer), position_embedding_type="learned")
    compare("sft", model, rows, {"processing_class": tokenizer, "data_collator": collator})


@pytest.mark.parametrize("method", CLASSES)
@pytest.mark.parametrize("lora", [{}, {"target_modules": "all-linear", "use_dora": True}], ids=["default", "dora"])
def test_lora_with_accumulation(tiny, threads, method, lora):
    but = ("logits/chosen", "logits/rejected") if method == "orpo" else ()
    compare(method, tiny, more={"peft_config": LoraConfig(**LORA, **lora)}, gradient_accumulation_steps=2, but=but)


@pytest.mark.parametrize(
    "settings",
    [
        *({"loss_type": name, "label_smoothing": 0.1} for name in DPO_LOSSES[:-1]),
        pytest.param({"loss_type": DPO_LOSSES[-1], "label_smoothing": 0.1}, marks=needs_newest_trl),
        pytest.param(
            {"loss_type": ["sigmoid", "sft"], "loss_weights": [1, 0.5], "use_weighting": True}, marks=needs_newest_trl
        ),
        {"ld_alpha": 0.5, "f_divergence_type": "js_divergence"},
        {"precompute_ref_log_probs": True, "max_length": 50},
        {"sync_ref_model": True, "ref_model_sync_steps": 1},
    ],
    ids=str,
)
def test_dpo(tiny, tokenizer, settings):
    reference = tiny_model(len(tokenizer))
    torch.manual_seed(1)
    for parameter in reference.parameters():
        parameter.data += 0.01 * torch.randn_like(parameter)
    compare("dpo", tiny, more={"ref_model": reference}, **settings)


@needs_newest_trl
def test_every_dpo_loss_is_tested(tiny):
    trainer = build(trl.DPOTrainer, trl.DPOConfig, str(tiny), chat_rows(uneven_pairs()), {"loss_type": "?"}, {})
    with pytest.raises(ValueError, match="Should be one of") as error:
        trainer.train()
    assert sorted(eval(str(error.value).partition("one of")[2])) == sorted(DPO_LOSSES)


def test_orpo(tiny, threads):
    compare("orpo", tiny, but=("logits/chosen", "logits/rejected"))  # TRL's mean includes the logits of padding


def test_another_attention_runs_padded_on_the_fast_path(tiny):
    compare("sft", tiny, model_init_kwargs={"attn_implementation": "eager"})


def test_orpos_mean_logits_where_there_is_no_padding(tiny):
    pairs = [{"prompt": f"Say {letter}.", "chosen": "a", "rejected": "b"} for letter in "cdefghij"]
    compare("orpo", tiny, chat_rows(pairs))


@pytest.mark.parametrize(
    ("reason", "settings", "more"),
    [
        ("neftune", {"neftune_noise_alpha": 5}, {}),
        (
            "reentrant",
            {"activation_checkpointing": True, "activation_checkpointing_kwargs": {"use_reentrant": True}},
            {},
        ),
        ("plain LoRA", {}, {"peft_config": PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)}),
    ],
)
def test_what_is_not_covered_is_left_to_trl_and_said_once(tiny, caplog, reason, settings, more):
    with caplog.at_level(logging.WARNING, "sprout_hf"):
        compare("sft", tiny, more=more, fallback_reason=reason, **settings)
    (said,) = [record.message for record in caplog.records if record.name.startswith("sprout_hf")]
    assert reason in said


@pytest.mark.parametrize("method", CLASSES)
def test_a_mixture_of_experts_is_left_to_trl(tokenizer, method):
    sizes = {"vocab_size": len(tokenizer), "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "num_local_experts": 3}
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model("mixtral", **sizes))
    more = {"processing_class": tokenizer} | ({"ref_model": copy.deepcopy(model)} if method == "dpo" else {})
    compare(method, model, more=more, fallback_reason="a mixture of experts")


def test_callbacks_metrics_an_optimizer_and_checkpoints(tiny):
    def accuracy(prediction):
        labels = prediction.label_ids[:, 1:]
        return {"accuracy": float((prediction.predictions[:, :-1] == labels)[labels != -100].mean())}

    more = {"compute_metrics": accuracy, "preprocess_logits_for_metrics": lambda logits, _: logits.argmax(-1)}
    more |= {"callbacks": [EarlyStoppingCallback(2, 0.9)], "optimizer_cls_and_kwargs": (torch.optim.ASGD, {"lr": 0.1})}
    best = {
        "load_best_model_at_end": True,
        "metric_for_best_model": "accuracy",
        "save_strategy": "steps",
        "save_steps": 1,
    }
    trainer = compare("sft", tiny, more=more, max_steps=9, **best)
    ours, parent = (
        sorted(path.relative_to(folder) for path in Path(folder).rglob("*"))
        for folder in ("SproutSFTTrainer", "SFTTrainer")
    )
    assert trainer.state.global_step == 3 and ours == parent
    torch.testing.assert_close(weights("SproutSFTTrainer/checkpoint-3"), weights("SFTTrainer/checkpoint-3"))
    assert trainer.predict(trainer.eval_dataset).metrics["test_accuracy"] == trainer.evaluate()["eval_accuracy"]


def test_the_parents_order_of_arguments_and_the_embedded_models_name(tiny):
    rows, settings = chat_rows(uneven_pairs()), SETTINGS | {"eval_strategy": "no"}
    assert len(SproutDPOTrainer(tiny, None, trl.DPOConfig("a", **settings), None, rows).train_dataset) == 8
    rows = chat_rows(uneven_rows())
    assert (
        SproutSFTTrainer("sprout-nano", trl.SFTConfig("b", **settings), None, rows).model.config.model_type == "sprout"
    )
    with pytest.raises(SproutError, match="recipe's config"):
        SproutSFTTrainer(tiny, trl.SFTConfig("c", **settings), train_dataset=rows, replay_dataset=rows)


def test_bfloat16_is_as_near_to_float32_as_trls(tiny):
    runs = [(trl.SFTTrainer, False), (trl.SFTTrainer, True), (SproutSFTTrainer, True)]
    rows = chat_rows(uneven_rows())
    steps = [trained(build(cls, trl.SFTConfig, str(tiny), rows, {"bf16": bf16}, {}))[1][0] for cls, bf16 in runs]
    exact, stock, ours = (torch.cat([own.flatten() for own in step.values()]) for step in steps)
    assert 0.5 < (ours - exact).norm() / (stock - exact).norm() < 2


def test_a_copy_of_a_trained_model_has_its_own_weights(tiny):
    trainer = compare("sft", tiny)
    twin, batch = copy.deepcopy(trainer.model), trainer.data_collator(list(trainer.train_dataset))
    before = logits_of(twin), twin(**batch, fused_lm_head=True).loss
    trainer.model.model.norm.weight.data.zero_()
    torch.testing.assert_close((logits_of(twin), twin(**batch, fused_lm_head=True).loss), before)


@pytest.mark.long
def test_two_ranks(tiny):
    assert on_two_ranks(__file__, tiny).count("equal") == 2


if __name__ == "__main__":  # on each of two ranks
    import sys

    folder, lora = Path(sys.argv[1]), {"peft_config": LoraConfig(**LORA)}
    compare("sft", folder, per_device_train_batch_size=2, gradient_accumulation_steps=2)
    compare("sft", folder, more=lora, activation_checkpointing=True)
    compare("dpo", folder, more=lora, per_device_train_batch_size=2, gradient_accumulation_steps=2)
    compare("orpo", folder, but=("logits/chosen", "logits/rejected"))
    print("equal")


@pytest.mark.parametrize("method", CLASSES)
def test_rows_that_share_a_system_prompt(tiny, threads, method):
    rows = chat_rows(uneven_rows(11) if method == "sft" else uneven_pairs(11))
    system = {"role": "system", "content": " ".join(STORIES[0].split()[:25])}
    compare(
        method,
        tiny,
        rows.map(lambda row: {"prompt": [system, *row["prompt"]]}),
        but=("logits/chosen", "logits/rejected"),
    )
