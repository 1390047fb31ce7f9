"""KTO and GRPO against stock TRL, under TRL's configs and under the recipes'."""

import pytest
import torch
import trl
from datasets import Dataset
from helpers import OLDER_TRL, assert_same_training, chat_rows, trained, trainer_for, uneven_pairs, uneven_rows, user
from peft import LoraConfig

from sprout_hf import SproutGRPOTrainer, SproutKTOTrainer
from sprout_hf.engine import forward

SETTINGS = {"disable_tqdm": True, "save_strategy": "no", "max_steps": 2, "logging_steps": 1, "optim": "sgd"}
SETTINGS |= {
    "per_device_train_batch_size": 4,
    "learning_rate": 1e-2,
    "lr_scheduler_type": "constant",
    "warmup_steps": 0,
}
STOCK = SETTINGS | {"use_cpu": True, "bf16": False, "activation_checkpointing": False}
ONLINE = {"num_generations": 2, "max_completion_length": 20, "temperature": 0.7, "shuffle_dataset": False}
PROMPTS = [{"prompt": [user("Go" + " on" * count)]} for count in range(8)]


def variety(completion_ids, **_):
    return [sum(ids) % 7 for ids in completion_ids]


def labelled():
    return chat_rows(uneven_rows()).add_column("label", [True, False, False] * 2 + [True] * 2)


@pytest.mark.parametrize(
    "more", [{}, {"loss_type": "apo_zero_unpaired", "precompute_ref_log_probs": True, "undesirable_weight": 2.0}]
)
def test_kto_is_a_drop_in(tiny, more):
    ours, stock = (
        cls(str(tiny), args=trl.KTOConfig("out", **STOCK | more), train_dataset=labelled())
        for cls in (SproutKTOTrainer, trl.KTOTrainer)
    )
    assert_same_training(trained(ours), trained(stock))
    assert ours.patch.fallback_reason is None


@pytest.mark.parametrize(("rows", "held"), [(labelled(), 2 << 30), (chat_rows(uneven_pairs()), 0)])
def test_the_kto_recipe_has_trls_loss_even_where_activations_are_dropped(tiny, rows, held, threads, monkeypatch):
    monkeypatch.setattr(forward, "_HELD_BYTES", held)
    settings = {"gradient_accumulation_steps": 2, "desirable_weight": 1.5}
    ours, examples = trainer_for("kto", tiny, rows, micro_batch_tokens=40, **SETTINGS | settings)
    stock = trl.KTOTrainer(str(tiny), args=trl.KTOConfig("out", **STOCK | settings), train_dataset=examples.train)
    assert len(set(examples.train["label"])) == 2
    assert ours.train_dataset["label"] == stock.train_dataset["label"] or OLDER_TRL  # which does not shuffle
    stock.train_dataset = ours.train_dataset  # TRL's tokens end in a line break after the stop token
    (log, gradients), (expected_log, expected) = trained(ours), trained(stock)
    shown = [[{name: line[name] for name in ("loss", "kl")} for line in own[:2]] for own in (log, expected_log)]
    assert_same_training((shown[0], gradients), (shown[1], expected))


def recording(trainer):
    """Its rollouts, as they are made."""
    made, roll_out = [], trainer.rollout_func
    trainer.rollout_func = lambda *arguments: made.append(roll_out(*arguments)) or made[-1]
    return made


def stock_grpo(model, rollouts, peft_config=None, **settings):
    args = trl.GRPOConfig("out", **STOCK | ONLINE | settings)
    trainer = trl.GRPOTrainer(str(model), variety, args, Dataset.from_list(PROMPTS), peft_config=peft_config)
    trainer.rollout_func = lambda prompts, trainer: rollouts.pop(0)
    return trainer


@pytest.mark.parametrize(
    "settings",
    [
        *({"loss_type": name} for name in ("grpo", "dapo", "bnpo", "dr_grpo", "cispo", "sapo", "vespo")),
        {"loss_type": "luspo", "importance_sampling_level": "sequence"},
        {"beta": 0.2, "lora": True},
        {"num_iterations": 2, "loss_type": "grpo"},
        {"top_entropy_quantile": 0.5, "gradient_accumulation_steps": 2},
    ],
    ids=str,
)
def test_grpo_is_a_drop_in_on_the_same_completions(tiny, settings, monkeypatch):
    # TRL may shuffle with the global generator, which only the trainer that samples has advanced.
    monkeypatch.setattr("trl.trainer.grpo_trainer.shuffle_sequence_dict", lambda rows, *_, **__: rows)
    settings = dict(settings)
    lora = {"peft_config": LoraConfig()} if settings.pop("lora", False) else {}
    args = trl.GRPOConfig("out", **STOCK | ONLINE | settings)
    ours = SproutGRPOTrainer(str(tiny), variety, args, Dataset.from_list(PROMPTS), **lora)
    ours.eos_token_ids += range(100)  # so that the completions differ in length
    rollouts = recording(ours)
    found = trained(ours)
    assert len({len(ids) for ids in rollouts[0]["completion_ids"]}) > 1 and ours.patch.fallback_reason is None
    stock = stock_grpo(tiny, rollouts, **lora, **settings)
    stock.eos_token_ids = ours.eos_token_ids
    assert_same_training(found, trained(stock), but=("step_time",))


def test_the_grpo_recipe_has_trls_loss_and_prompts(tiny, tokenizer):
    settings = {"gradient_accumulation_steps": 2, "beta": 0.1}
    ours, _ = trainer_for("grpo", tiny, PROMPTS, reward=variety, **SETTINGS | ONLINE | settings)
    rollouts = recording(ours)
    log, gradients = trained(ours)
    assert (
        rollouts[0]["prompt_ids"][2]
        == tokenizer.apply_chat_template(PROMPTS[1]["prompt"], add_generation_prompt=True)["input_ids"]
    )
    expected_log, expected = trained(stock_grpo(tiny, rollouts, **settings))
    names = ("loss", "reward", "rewards/variety/mean", "kl", "entropy", "num_tokens")
    shown = [[{name: line[name] for name in names} for line in own[:2]] for own in (log, expected_log)]
    assert_same_training((shown[0], gradients), (shown[1], expected))


def test_rollouts_follow_the_temperature_and_other_settings_are_left_to_trl(tiny, caplog):
    def build(**settings):
        args = trl.GRPOConfig("out", **STOCK | ONLINE | settings)
        return SproutGRPOTrainer(str(tiny), variety, args, Dataset.from_list(PROMPTS))

    trainer = build(temperature=1e-4)
    found = trainer.rollout_func([PROMPTS[0]["prompt"]], trainer)
    greedy = trainer.model.generate(torch.tensor(found["prompt_ids"]), do_sample=False, max_new_tokens=20)
    assert found["prompt_ids"][0] + found["completion_ids"][0] == greedy[0].tolist()
    assert build(min_p=0.1).rollout_func is None and "does not cover min_p" in caplog.text


@pytest.mark.parametrize(("given", "weights"), [({}, (4, 1)), ({"undesirable_weight": 1.0}, (1, 1))])
def test_lopsided_labels_are_balanced_unless_the_user_sets_a_weight(tiny, given, weights):
    rows = [row | {"label": index % 5 == 0} for index, row in enumerate(uneven_rows(10))]
    stated = dict(zip(("desirable_weight", "undesirable_weight"), weights, strict=True))
    ours, expected = (trained(trainer_for("kto", tiny, rows, **SETTINGS | own)[0]) for own in (given, stated))
    assert_same_training(ours, expected)
