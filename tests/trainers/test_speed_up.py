"""`speed_up` on TRL's own trainers, and the model call that it answers."""

import logging

import pytest
import torch
import trl
from datasets import Dataset
from helpers import assert_same_training, chat_rows, gradients, tiny_model, trained, uneven_pairs, uneven_rows, user
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification
from trl.trainer.utils import add_fused_lm_head

from sprout_hf import SproutError, speed_up
from sprout_hf.engine.linear import Head
from sprout_hf.engine.patch import ForwardPatch
from sprout_hf.trainers.orpo import ORPOConfig, ORPOTrainer

SETTINGS = {"use_cpu": True, "bf16": False, "disable_tqdm": True, "save_strategy": "no", "max_steps": 2}
SETTINGS |= {"per_device_train_batch_size": 4, "logging_steps": 1, "optim": "sgd", "learning_rate": 1e-2}
METRICS = ("entropy", "is_top1", "mean_logits", "log_sum_sq_probs")


def length(completions, **columns):
    return [float(len(completion[0]["content"])) for completion in completions]


def stock(name, model):
    prompts = Dataset.from_list([{"prompt": [user("Go" + " on" * count)]} for count in range(8)])
    online = {"num_generations": 2, "max_completion_length": 12, "temperature": 0.7, "beta": 0.1}
    cls, config, rows, settings = {
        "sft": (trl.SFTTrainer, trl.SFTConfig, chat_rows(uneven_rows()), {}),
        "dpo": (trl.DPOTrainer, trl.DPOConfig, chat_rows(uneven_pairs()), {}),
        "orpo": (ORPOTrainer, ORPOConfig, chat_rows(uneven_pairs()), {}),
        "kto": (trl.KTOTrainer, trl.KTOConfig, chat_rows(uneven_pairs()), {}),
        "grpo": (trl.GRPOTrainer, trl.GRPOConfig, prompts, online),
        "rloo": (trl.RLOOTrainer, trl.RLOOConfig, prompts, online),
    }[name]
    more = {"reward_funcs": length} if settings else {}
    return cls(str(model), args=config("out", **SETTINGS | settings), train_dataset=rows, **more)


@pytest.mark.parametrize("name", ["sft", "dpo", "orpo", "kto", "grpo", "rloo"])
def test_a_stock_trainer_keeps_its_results_and_runs_no_padding(tiny, name):
    expected, trainer, shapes = trained(stock(name, tiny)), stock(name, tiny), []
    patch = speed_up(trainer).patch
    assert speed_up(trainer) is trainer and trainer.patch is patch
    trainer.model.model.embed_tokens.register_forward_hook(
        lambda module, inputs, output: shapes.append(inputs[0].shape) if torch.is_grad_enabled() else None
    )
    padded = ("logits/chosen", "logits/rejected") if name == "orpo" else ()
    assert_same_training(trained(trainer), expected, but=("step_time", *padded))
    assert shapes and all(rows == 1 for rows, _ in shapes) and trainer.patch.fallback_reason is None


def test_another_trainer_is_left_alone_and_other_things_are_refused(tiny, caplog):
    model = AutoModelForSequenceClassification.from_pretrained(tiny, num_labels=1)
    trainer = trl.RewardTrainer(model, trl.RewardConfig("out", **SETTINGS), train_dataset=chat_rows(uneven_pairs()))
    with caplog.at_level(logging.WARNING, "sprout_hf"):
        speed_up(trainer)
    assert "does not cover RewardTrainer" in caplog.text and "forward" not in vars(model)
    with pytest.raises(SproutError, match="already built"):
        speed_up(trl.SFTTrainer)


def test_a_subclass_with_its_own_loss_stays_on_the_fast_path(tiny):
    class Focal(trl.SFTTrainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            log_probs = model(**inputs, fused_lm_head=True).log_probs
            return -((1 - log_probs.exp()) ** 2 * log_probs).sum() / num_items_in_batch

    def build():
        return Focal(str(tiny), trl.SFTConfig("out", **SETTINGS), train_dataset=chat_rows(uneven_rows()))

    expected, trainer = trained(build()), speed_up(build())
    assert_same_training(trained(trainer), expected)
    assert trainer.patch.fallback_reason is None


def pair_of_models(grad_output=None, chunk_tokens=30, vocab_size=300):
    """One with TRL's head, and one with the patch over that."""
    models, patch = (
        [tiny_model(vocab_size), tiny_model(vocab_size)],
        ForwardPatch(Head(chunk_tokens, 0.8, METRICS), torch.enable_grad, grad_output),
    )
    for model in models:
        add_fused_lm_head(model, 0.8, outputs=("log_probs", *METRICS))
    patch.attach(models[1])
    return *models, patch


def batch(length=40):
    torch.manual_seed(0)
    ids, mask = torch.randint(1, 300, (4, length)), torch.ones(4, length, dtype=torch.long)
    mask[0, 30:], mask[1, :7], mask[2, 10:13] = 0, 0, 0  # padding on the right, on the left, and inside
    labels = ids.masked_fill(mask * mask.roll(1, 1) == 0, -100)
    labels[3] = -100
    return {"input_ids": ids, "attention_mask": mask, "labels": labels, "fused_lm_head": True}


def twice(output):
    output.loss.backward(retain_graph=True)
    return output.loss


LOSSES = {
    "the model's own": (lambda output: output.loss, False),
    "one that was not assumed": (lambda output: output.log_probs.square().sum(), True),
    "with the entropy": (lambda output: output.loss - output.entropy.mean(), True),
    "differentiated twice": (twice, True),
}


@pytest.mark.parametrize("name", LOSSES)
def test_every_output_and_gradient_is_that_of_trls_head(threads, name):
    (loss, unexpected), results = LOSSES[name], []
    *models, patch = pair_of_models(grad_output=lambda log_probs, weights: weights)
    for model in models:
        output = model(**batch())
        loss(output).backward()
        results.append((dict(output), gradients(model)))
    torch.testing.assert_close(*results, atol=2e-3 if "assumed" in name else 2e-5, rtol=1e-3)
    assert bool(patch.fallback_reason) == unexpected and torch.get_num_threads() == threads


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"shift_labels": batch()["labels"]}, "argument shift_labels"),
        ({"labels": batch()["input_ids"]}, "follows padding"),
        ({"labels": torch.full((4, 40), -100)}, None),
    ],
)
def test_a_call_that_is_not_known_goes_to_trls_head(change, reason):
    theirs, ours, patch = pair_of_models()
    torch.testing.assert_close(dict(ours(**batch() | change)), dict(theirs(**batch() | change)))
    assert reason in patch.fallback_reason if reason else patch.fallback_reason is None


@pytest.mark.parametrize("grad_output", [None, lambda log_probs, weights: weights], ids=["any loss", "a known loss"])
def test_the_heads_memory_follows_the_micro_batch_and_not_the_longest_row(grad_output):
    torch.manual_seed(0)
    model = tiny_model(5000, max_position_embeddings=2048)
    add_fused_lm_head(model)
    ForwardPatch(Head(128), torch.enable_grad, grad_output).attach(model)
    ids, widths, kept = torch.randint(5000, (2, 2000)), [], []
    model.lm_head.register_forward_hook(lambda module, inputs, output: widths.append(len(output)))
    with torch.autograd.graph.saved_tensors_hooks(lambda saved: kept.append(saved.shape) or saved, lambda saved: saved):
        threads = torch.get_num_threads()
        torch.set_num_threads(1)  # the hooks hold for one thread only
        model(input_ids=ids, labels=ids, fused_lm_head=True).loss.backward()
        torch.set_num_threads(threads)
    assert (
        max(widths) <= 128 * 1.5 and kept and not [shape for shape in kept if shape[-1:] == (5000,) and shape[0] != 32]
    )


def test_a_row_of_context_plus_one_tokens_also_trains_on_trls_head(tiny):
    model, ids = AutoModelForCausalLM.from_pretrained(tiny), torch.randint(300, (1, 257))
    expected = model(input_ids=ids, labels=ids).loss
    add_fused_lm_head(model)
    ForwardPatch(Head(100), torch.enable_grad, fallback_reason="this test").attach(model)
    torch.testing.assert_close(model(input_ids=ids, labels=ids, fused_lm_head=True).loss, expected)


def test_an_orpo_subclass_keeps_its_own_forward_pass(tiny):
    class Halving(ORPOTrainer):
        def concatenated_forward(self, model, batch):
            chosen, *rest = super().concatenated_forward(model, batch)
            return chosen / 2, *rest

    def build():
        return Halving(str(tiny), args=ORPOConfig("out", **SETTINGS), train_dataset=chat_rows(uneven_pairs()))

    assert_same_training(trained(speed_up(build())), trained(build()))
