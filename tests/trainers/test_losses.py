"""Each trainer's loss and gradient against a formula, computed one sequence at a time."""

import copy
import math
from pathlib import Path

import pytest
import torch
import trl
from helpers import (
    STORIES,
    answer_logprobs,
    gradients,
    logits_of,
    losses,
    same_weights,
    sprout,
    trainer_for,
    uneven_pairs,
    uneven_rows,
    write_jsonl,
)
from torch.nn.functional import logsigmoid
from transformers import AutoModelForCausalLM
from trl.trainer.utils import FusedCausalLMOutput

from sprout_hf.assets import SAMPLE_STORIES
from sprout_hf.loading.models import load_model
from sprout_hf.trainers.muon import MuonWithAdamW
from sprout_hf.training import ModelArguments, Run


def step(trainer, replay=()):
    return trainer.accumulate(trainer.model, [list(trainer.train_dataset)], replay), gradients(trainer.model)


def assert_matches(trainer, formula):
    metrics, found = step(trainer)
    expected = formula()
    expected.backward()
    assert metrics["loss"] == pytest.approx(expected.item(), rel=1e-4)
    torch.testing.assert_close(found, gradients(trainer.model), atol=2e-5, rtol=1e-3)
    return metrics


def nudge(model):
    torch.manual_seed(1)
    for parameter in model.parameters():
        parameter.data += 0.01 * torch.randn_like(parameter) * parameter.requires_grad


def sides(model, tokenizer, pair):
    return [answer_logprobs(model, tokenizer, pair["prompt"], pair[side]) for side in ("chosen", "rejected")]


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("budget", [1, 150, 9999])
def test_sft_is_the_mean_over_all_answer_tokens(tiny, tokenizer, threads, lora, budget):
    rows = uneven_rows()
    trainer, _ = trainer_for("sft", tiny, rows, {"use_peft": lora}, micro_batch_tokens=budget)
    nudge(trainer.model)
    assert_matches(
        trainer, lambda: -torch.cat([answer_logprobs(trainer.model, tokenizer, *r.values()) for r in rows]).mean()
    )


def test_dpo_is_the_papers_formula(tiny, tokenizer, threads):
    pairs = uneven_pairs()
    trainer, _ = trainer_for("dpo", tiny, pairs, beta=0.3, micro_batch_tokens=200)
    trainer.compute_reference()
    reference, margins = copy.deepcopy(trainer.model).requires_grad_(False), []
    nudge(trainer.model)
    for pair in pairs:
        (chosen, rejected), (ref_chosen, ref_rejected) = (sides(m, tokenizer, pair) for m in (trainer.model, reference))
        margins.append(0.3 * ((chosen - ref_chosen).sum() - (rejected - ref_rejected).sum()))
    margins = torch.stack(margins)
    metrics = assert_matches(trainer, lambda: -logsigmoid(margins).mean())
    assert metrics["rewards/margins"] == pytest.approx(margins.mean().item(), abs=1e-4)
    assert metrics["rewards/accuracies"] == (margins > 0).float().mean()


@pytest.mark.parametrize("loss_type", ["nll", "dft"])
@pytest.mark.parametrize("flags", [{}, {"padding_free": True}])
@pytest.mark.parametrize("covered", [True, False])
def test_sft_weighs_the_requested_words(tiny, tokenizer, loss_type, flags, covered):
    rows = [
        {"prompt": "Write a short story.\nWords: garden", "completion": f"The garden is{' a garden' * n}."}
        for n in (3, 1)
    ]
    trainer, _ = trainer_for(
        "sft", tiny, rows, loss_type=loss_type, word_weight=5, repeat_weight=0.5, micro_batch_tokens=1, **flags
    )
    if not covered:
        trainer.patch.fall_back("this test")
    logprobs, weights = torch.cat([answer_logprobs(trainer.model, tokenizer, *row.values()) for row in rows]), []
    for row in rows:
        is_word = torch.tensor(tokenizer.encode(f"{row['completion']}<|end|>")) == tokenizer.encode(" garden")[0]
        weights.append(torch.where(is_word, torch.where(is_word.cumsum(0) == 1, 5, 0.5), 1))
    terms = -logprobs * (logprobs.exp().detach() if loss_type == "dft" else 1)
    assert_matches(trainer, lambda: (torch.cat(weights) * terms).sum() / torch.cat(weights).sum())
    assert (trainer.patch.fallback_reason is None) == covered


def test_token_weights_reach_only_dpos_likelihood_term(tiny, tokenizer, refused):
    pair = {
        "prompt": "Write a short story.\nWords: garden",
        "chosen": "The garden is a garden.",
        "rejected": "A garden.",
    }
    trainer, _ = trainer_for("dpo", tiny, [pair], loss_type=["sigmoid", "sft"], word_weight=5, repeat_weight=0.5)
    trainer.compute_reference()
    reference = copy.deepcopy(trainer.model).requires_grad_(False)
    nudge(trainer.model)
    (chosen, rejected), (ref_chosen, ref_rejected) = (sides(m, tokenizer, pair) for m in (trainer.model, reference))
    margin, weights = 0.1 * ((chosen - ref_chosen).sum() - (rejected - ref_rejected).sum()), torch.ones(len(chosen))
    weights[torch.tensor(tokenizer.encode(f"{pair['chosen']}<|end|>")) == tokenizer.encode(" garden")[0]] = (
        torch.tensor([5, 0.5])
    )
    assert_matches(trainer, lambda: -logsigmoid(margin) - (weights * chosen).sum() / weights.sum())
    assert "add sft to --loss_type" in refused("dpo", word_weight=5)


def test_orpo_is_the_papers_formula_on_the_answer_alone(tiny, tokenizer, threads):
    pairs = uneven_pairs()
    trainer, _ = trainer_for("orpo", tiny, pairs, beta=0.3, micro_batch_tokens=200)

    def loss(pair):
        chosen, rejected = (side.mean().exp() for side in sides(trainer.model, tokenizer, pair))
        return -chosen.log() - 0.3 * logsigmoid(((chosen / (1 - chosen)) / (rejected / (1 - rejected))).log())

    assert_matches(trainer, lambda: torch.stack([loss(pair) for pair in pairs]).mean())


@pytest.mark.parametrize("method", ["dpo", "orpo"])
def test_long_empty_and_memorised_answers_give_no_nan(tiny, method):
    pairs = [{"prompt": "p", "chosen": "a", "rejected": r} for r in ("\x01" * 240, "", "\x01" * 999, "b")]
    trainer, examples = trainer_for(method, tiny, pairs)
    assert examples.counts["train"].reasons == {"malformed": 1, "over_context": 1}
    getattr(trainer, "compute_reference", list)()
    trainer.model.model.norm.weight.data *= 1e4  # every token is now certain or impossible
    metrics, found = step(trainer)
    assert all(map(math.isfinite, metrics.values())) and all(value.isfinite().all() for value in found.values())


def test_orpo_survives_a_memorised_answer(tiny):
    trainer, _ = trainer_for("orpo", tiny, [{"prompt": "p", "chosen": "a", "rejected": "b"}])
    batch = trainer.data_collator(list(trainer.train_dataset))
    mask = trainer.model_inputs(batch)["labels"][:, 1:] != -100
    certain = torch.zeros(mask.shape, requires_grad=True)
    output = FusedCausalLMOutput(log_probs=certain, mean_logits=certain.detach(), label_mask=mask)
    loss = trainer.compute_loss(lambda **inputs: output, batch)
    assert loss.isfinite() and torch.autograd.grad(loss, certain)[0].isfinite().all()


@pytest.mark.parametrize("start", ["tuned", "adapter"])
@pytest.mark.parametrize(
    ("flags", "precompute"),
    [
        ({}, None),
        ({}, False),
        ({"use_peft": True}, None),
        ({"use_peft": True}, False),
        ({"use_peft": True, "load_in_8bit": True}, None),
    ],
    ids=["full", "full with a reference model", "lora", "lora with a reference adapter", "int8"],
)
def test_dpo_starts_at_ln_2_and_saves_what_it_trained(request, start, flags, precompute):
    start = request.getfixturevalue(start)
    settings = {"output_dir": "out", "max_steps": 3, "learning_rate": 3e-3 if flags else 3e-4, "warmup_steps": 0}
    trainer, examples = trainer_for(
        "dpo", start, uneven_pairs(), flags, precompute_ref_log_probs=precompute, **settings
    )
    assert trainer.ref_model is None or precompute is False
    with Run(trainer.args, ModelArguments(str(start), **flags)) as run:
        run.train(trainer, examples)
    assert losses("out")[0]["loss"] == pytest.approx(math.log(2), abs=1e-4) and losses("out")[-1]["loss"] < 0.69
    quantization = trl.get_quantization_config(ModelArguments(**flags))
    reloaded = load_model("out", quantization=quantization, device="cpu")[0]
    torch.testing.assert_close(logits_of(reloaded), logits_of(trainer.model.eval()), atol=1e-4, rtol=0)
    assert not list(Path("out").rglob("ref"))


@pytest.mark.parametrize(
    "flags", [{}, {"use_peft": True}, {"use_peft": True, "load_in_8bit": True}], ids=["full", "lora", "int8"]
)
def test_orpo_widens_the_margin(tuned, flags):
    data = write_jsonl("pairs.jsonl", uneven_pairs())
    sprout(
        "orpo",
        model_name_or_path=tuned,
        dataset_name=data,
        output_dir="out",
        max_steps=8,
        learning_rate=5e-3,
        beta=2,
        **flags,
    )
    assert losses("out")[-1]["rewards/margins"] > losses("out")[0]["rewards/margins"]


@pytest.mark.parametrize("method", ["sft", "dpo", "orpo"])
def test_how_a_batch_is_divided_makes_no_difference(tiny, method):
    data = write_jsonl("pairs.jsonl", uneven_pairs(11))
    for size in (1, 8):
        flags = {"per_device_train_batch_size": size, "gradient_accumulation_steps": 8 // size, "max_steps": 3}
        sprout(method, model_name_or_path=tiny, dataset_name=data, output_dir=f"by-{size}", **flags)
    assert same_weights("by-1", "by-8") and not same_weights("by-1", tiny)


def test_the_whole_update_equals_a_plain_loop(tiny, tokenizer):
    rows, model = uneven_rows(), AutoModelForCausalLM.from_pretrained(tiny)
    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    for _ in range(2):
        (-torch.cat([answer_logprobs(model, tokenizer, *row.values()) for row in rows]).mean()).backward()
        optimizer.step()
        optimizer.zero_grad()
    sprout("sft", model_name_or_path=tiny, dataset_name=write_jsonl("rows.jsonl", rows), output_dir="out", max_steps=2,
           optim="sgd", learning_rate=0.5, lr_scheduler_type="constant", max_grad_norm=0,
           per_device_train_batch_size=2, gradient_accumulation_steps=4)  # fmt: skip
    torch.testing.assert_close(AutoModelForCausalLM.from_pretrained("out").state_dict(), model.state_dict())


@pytest.mark.parametrize("method", ["sft", "dpo", "orpo"])
def test_replay_adds_the_loss_on_plain_text(tiny, tokenizer, method):
    Path("plain.txt").write_text(STORIES[0])
    data = {"replay_dataset": "plain.txt"}
    trainer, _ = trainer_for(method, tiny, uneven_pairs(), data_settings=data, replay_weight=0.5)
    getattr(trainer, "compute_reference", list)()
    alone, without = step(trainer)
    metrics, found = step(trainer, replay=[0])
    ids = torch.tensor([tokenizer.encode(f"{STORIES[0]}<|endoftext|>")])
    replay = trainer.model(ids, labels=ids).loss
    replay.backward()
    assert (metrics["loss"], metrics["replay_loss"]) == pytest.approx((alone["loss"], replay.item()), rel=1e-5)
    expected = {name: without[name] + 0.5 * value for name, value in gradients(trainer.model).items()}
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-3)


def test_weighted_tokens_change_training_and_not_validation(tiny):
    for weight in (1, 9):
        sprout(
            "sft",
            model_name_or_path=tiny,
            dataset_name=SAMPLE_STORIES,
            output_dir=f"w{weight}",
            max_steps=1,
            word_weight=weight,
        )
    plain, weighted = losses("w1"), losses("w9")
    assert plain[0] == weighted[0] and plain[1]["loss"] != weighted[1]["loss"]


def test_muon_equals_torchs_muon_and_adamw(tiny):
    trainer, _ = trainer_for("sft", tiny, uneven_rows(), optim="muon", learning_rate=0.01, weight_decay=0.1)
    model, twin = trainer.model, copy.deepcopy(trainer.model)
    start, groups = copy.deepcopy(model.state_dict()), {True: [], False: []}
    for name, parameter in twin.named_parameters():
        groups["proj" in name].append({"params": [parameter], "weight_decay": 0.1 * (parameter.ndim == 2)})
    ours = trainer.create_optimizer()
    theirs = [
        torch.optim.Muon(groups[True], 0.01, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(groups[False], 0.01, (0.9, 0.95)),
    ]
    assert isinstance(ours, MuonWithAdamW)
    for _ in range(3):
        for one, other in zip(model.parameters(), twin.parameters(), strict=True):
            one.grad = torch.randn_like(one)
            other.grad = one.grad.clone()
        for optimizer in (ours, *theirs):
            optimizer.step()
    for (name, one), other in zip(model.named_parameters(), twin.parameters(), strict=True):
        # torch computes Muon in bfloat16
        assert (one - other).norm() < (0.05 if "proj" in name else 1e-4) * (other - start[name]).norm()


@pytest.mark.parametrize(("method", "at_the_reference"), [("dpo", math.log(2)), ("kto", 0.5)])
def test_rows_that_are_first_seen_in_evaluate_get_their_reference(tiny, method, at_the_reference):
    trainer, examples = trainer_for(method, tiny, uneven_pairs())
    assert trainer.evaluate(examples.train.select(range(4)))["eval_loss"] == pytest.approx(at_the_reference, abs=1e-3)
