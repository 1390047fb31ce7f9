"""Checks of a run's set-up, on its own model and data, and an estimate of its cost. Nothing is saved."""

import math
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import psutil
import pyarrow.compute as pc
import torch

from sprout_hf.data.encoding import IGNORE, Tokens
from sprout_hf.engine.forward import target_logprobs
from sprout_hf.loading.models import stop_tokens
from sprout_hf.runs.examples import Examples, read_tokens
from sprout_hf.trainers.batches import Item, read_items

_TRIAL_ROWS = 3
_TIMED_STEPS = 3


@dataclass(frozen=True)
class Check:
    name: str
    problem: str | None  # None if it passed


@dataclass(frozen=True)
class Cost:
    steps: int
    seconds: float
    tokens_per_second: float
    peak_bytes: int


def row_lengths(dataset: Any) -> np.ndarray:
    return pc.list_value_length(pc.list_flatten(dataset.data.table["input_ids"])).to_numpy()


def run_checks(trainer: Any, examples: Examples) -> list[Check]:
    tokenizer = trainer.processing_class
    sequences = read_tokens(examples.train, range(len(examples.first_rows)))
    answered = [
        (tokenizer.apply_chat_template(row["prompt"], add_generation_prompt=True)["input_ids"], sequence)
        for row, own in zip(examples.first_rows, sequences, strict=True)
        for sequence in own
        if "prompt" in row
    ]
    trainer.model.eval()  # without dropout, equal computations give equal numbers
    items = _trial_items(trainer, _TRIAL_ROWS)
    checks: dict[str, Callable[[], str | None]] = {}
    if answered:
        checks = {
            "the inference prompt is a prefix of the training tokens": lambda: _prefix(answered),
            "the answer's first token and its stop token have labels": lambda: _answer_labels(trainer, answered),
            "the prompt and any padding have no labels": lambda: _no_other_labels(trainer, answered, items),
        }
    checks["packed examples do not see each other"] = lambda: _isolation(trainer, items)
    checks["accumulated gradients equal the whole batch's"] = lambda: _accumulation(trainer, items)
    return [Check(name, check()) for name, check in checks.items()]


def _trial_items(trainer: Any, count: int) -> list[Item]:
    """The first rows, with DPO's reference computed for them alone."""
    whole = trainer.train_dataset, trainer.eval_dataset
    trainer.train_dataset, trainer.eval_dataset = whole[0].select(range(min(count, len(whole[0])))), None
    if hasattr(trainer, "reference"):
        trainer.reference.clear()
        trainer.compute_reference()
    items = read_items(trainer.train_dataset, range(len(trainer.train_dataset)))
    trainer.train_dataset, trainer.eval_dataset = whole
    return items


def _prefix(answered: list[tuple[list[int], Tokens]]) -> str | None:
    wrong = sum(sequence.ids[: len(prompt)].tolist() != prompt for prompt, sequence in answered)
    return f"in {wrong} of {len(answered)} sequences, it is tokenized differently" if wrong else None


def _answer_labels(trainer: Any, answered: list[tuple[list[int], Tokens]]) -> str | None:
    stops = stop_tokens(trainer.model, trainer.processing_class)
    for prompt, sequence in answered:
        if not sequence.weights[len(prompt) : len(prompt) + 1].any():
            return "an answer's first token has no label"
        if sequence.ids[-1] not in stops:
            return f"answers end in {trainer.processing_class.decode(sequence.ids[-1:])!r}, where generation won't stop"
        if not sequence.weights[-1]:
            return "the stop token has no label, so the model would never stop"
    return None


def _no_other_labels(trainer: Any, answered: list[tuple[list[int], Tokens]], items: list[Item]) -> str | None:
    for prompt, sequence in answered:
        labels = sequence.weights[: len(prompt)]
        earlier_answers_count = getattr(trainer.args, "assistant_only_loss", False)
        if (labels[[0, 1, -1]] if earlier_answers_count else labels).any():
            return "a token of the prompt has a label"
    documents = [document for item in items for document in item.documents]
    with torch.no_grad():
        scored = sum(map(len, target_logprobs(trainer.model, documents)))
    labelled = sum(int((document.targets != IGNORE).sum()) for document in documents)
    return None if scored == labelled else f"{scored} positions are scored, but the rows have {labelled} labels"


def _is_exact(trainer: Any) -> bool:
    """Whether results are free of the rounding that depends on a batch's shape."""
    return trainer.model.dtype == torch.float32 and not getattr(trainer.model, "is_loaded_in_8bit", False)


@torch.no_grad()
def _isolation(trainer: Any, items: list[Item]) -> str | None:
    model, first, second = trainer.model, items[0].documents[0], items[-1].documents[-1]
    packed = target_logprobs(model, [first, second])[1].cpu()
    alone = model(input_ids=torch.from_numpy(second.inputs)[None].to(model.device)).logits[0].float().cpu()
    scored = torch.from_numpy(second.targets != IGNORE)
    expected = -torch.nn.functional.cross_entropy(alone, torch.from_numpy(second.targets), reduction="none")[scored]
    gap = (packed - expected).abs().mean().item()
    return None if gap < (1e-4 if _is_exact(trainer) else 0.2) else f"a neighbour moves log-probabilities by {gap:.2g}"


def _accumulation(trainer: Any, items: list[Item]) -> str | None:
    budget, gradients = trainer.micro_batch_tokens, []
    for trainer.micro_batch_tokens in (1, sum(item.tokens for item in items)):
        trainer.accumulate(trainer.model, items, "train")
        gradients.append(torch.cat([p.grad.flatten() for p in trainer.model.parameters() if p.grad is not None]))
        trainer.model.zero_grad()
    trainer.micro_batch_tokens = budget
    gap = ((gradients[0] - gradients[1]).norm() / gradients[1].norm().clamp(min=1e-12)).item()
    return None if gap < (1e-3 if _is_exact(trainer) else 0.4) else f"they differ by {gap:.1%}"


def estimate_cost(trainer: Any, examples: Examples, share_read: float = 1.0) -> Cost:
    """Time a few real steps, cut down to a few micro-batches each, and scale them to the whole run."""
    args = trainer.args
    row_tokens = (row_lengths(examples.train) - 1).sum() / len(examples.train)
    items = _trial_items(
        trainer, min(args.rows_per_update, math.ceil(4 * max(trainer.micro_batch_tokens, 512) / row_tokens))
    )
    optimizer, passes, updates = trainer.create_optimizer(), [], []
    trainer.model.train()
    if args.activation_checkpointing:
        trainer.model.activation_checkpointing_enable()
    with trainer.lanes():
        for _ in range(_TIMED_STEPS):
            started = time.perf_counter()
            with trainer.accelerator.autocast():
                trainer.accumulate(trainer.model, items, "train")
            passes.append(time.perf_counter() - started)
            float(torch.nn.utils.clip_grad_norm_(trainer.model.parameters(), 1.0))
            optimizer.step()
            optimizer.zero_grad()
            updates.append(time.perf_counter() - started - passes[-1])
    per_token = float(np.median(passes)) / sum(item.tokens for item in items)

    rows = len(examples.train) / share_read
    per_epoch = math.ceil(rows / args.rows_per_update)
    steps = args.max_steps if args.max_steps > 0 else math.ceil(args.num_train_epochs * per_epoch)
    trained = steps * rows / per_epoch * row_tokens
    if examples.replay:
        trained += steps * args.replay_rows * row_lengths(examples.replay).mean()
    # A pass without gradients costs about a third of one with them.
    only_forward = rows * row_tokens if args.method == "dpo" else 0
    if examples.validation and args.eval_strategy != "no":
        interval = args.eval_steps if args.eval_steps >= 1 else args.eval_steps * steps
        only_forward += (1 + math.ceil(steps / per_epoch) + steps // interval) * row_lengths(examples.validation).sum()
    seconds = (trained + only_forward / 3) * per_token + steps * float(np.median(updates))
    return Cost(steps, seconds, trained / seconds, _peak_memory(args.device))


def _peak_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
