"""`sprout check`: test a run's set-up on its own model and data, and estimate its time and memory."""

import math
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice

import numpy as np
import psutil
import pyarrow.compute as pc
import torch
from datasets import Dataset

from sprout_hf.engine.forward import target_logprobs
from sprout_hf.engine.patch import to_sequences
from sprout_hf.loading.inspection import stop_tokens
from sprout_hf.runs.completions import describe_ties
from sprout_hf.runs.examples import Examples
from sprout_hf.tokenization.rows import Row
from sprout_hf.tokenization.sequences import IGNORE, Tokens
from sprout_hf.trainers.base import SproutTrainer
from sprout_hf.trainers.grpo import SproutGRPOTrainer
from sprout_hf.trainers.patching import speed_up
from sprout_hf.trainers.reference import ReferenceModelTrainer
from sprout_hf.trainers.rollouts import Group
from sprout_hf.utils.sampling import seeded_sample

PromptedSequences = list[tuple[list[int], Tokens]]  # (the prompt's ids at inference, the trained sequence)

_CHECKED_ROWS = 100
_TRIAL_ROWS = 3
_TIMED_STEPS = 3
_MIN_TRIAL_GROUPS = 6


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


@dataclass(frozen=True)
class Trial:
    """The outcome of a few trial steps of GRPO."""

    groups: list[Group]
    checks: list[Check]
    cost: Cost


def sequence_lengths(trainer: SproutTrainer, dataset: Dataset) -> np.ndarray:
    """Return the number of tokens in each sequence, as an array of shape `(sequences per row, rows)`."""
    table = dataset.with_format("arrow")[:]
    lengths = np.array([pc.list_value_length(table[name]).to_numpy() for name in trainer.token_columns])
    return lengths.reshape(1 + trainer.paired, -1, len(table)).sum(1)


def row_sequences(trainer: SproutTrainer, row: Row) -> list[Tokens]:
    """Return a row's sequences as the model receives them, without padding."""
    inputs = trainer.model_inputs(trainer.data_collator([row]))
    masks = inputs.get("attention_mask", torch.ones_like(inputs["labels"])).bool()
    sides = zip(inputs["input_ids"], (inputs["labels"] != IGNORE).float(), masks, strict=True)
    return [Tokens(ids[mask].numpy(), weights[mask].numpy()) for ids, weights, mask in sides]


def run_checks(trainer: SproutTrainer, examples: Examples) -> list[Check]:
    """Run the checks that apply to this trainer. Each `_check_*` function returns its problem, or None.

    The functions of this file change the trainer, so it must not be used for training afterwards.
    """
    rows, prompted = _trial_rows(trainer, _TRIAL_ROWS), _prompted_sequences(trainer, examples)
    checks: dict[str, Callable[[], str | None]] = {}
    if prompted:
        checks = {
            "the inference prompt is a prefix of the training tokens": lambda: _check_prefix(prompted),
            "the answer's first token and its stop token have labels": lambda: _check_answer_labels(trainer, prompted),
        }
        if trainer.paired or getattr(trainer.args, "completion_only_loss", None) is not False:
            checks["the prompt and any padding have no labels"] = lambda: _check_unlabelled(trainer, prompted, rows)
    checks["packed examples do not see each other"] = lambda: _check_isolation(trainer, rows)
    checks["accumulated gradients equal the whole batch's"] = lambda: _check_accumulation(trainer, rows)
    return [Check(name, check()) for name, check in checks.items()]


def _prompted_sequences(trainer: SproutTrainer, examples: Examples) -> PromptedSequences:
    """Tokenize a sample of the training rows, and pair each sequence with its prompt's ids at inference."""
    rows = examples.train
    if rows is None or not trainer.should_tokenize(rows) or "prompt" not in rows.column_names:
        return []
    tokenizing, prompted = trainer.dataset_tokenizer(trainer.args, trainer.processing_class), []
    for row in seeded_sample(rows, _CHECKED_ROWS):
        if not row["prompt"]:
            continue
        # Take the sequence that holds the row's last answer (two for a preference pair), before any packing.
        sequences = tokenizing.row_tokenizer.row(row)[-1 - trainer.paired :]
        stored = {name: values.tolist() for name, values in trainer.args.collator_columns.row(sequences).items()}
        messages = row["prompt"] + (row.get("completion") or [])[:-1]
        text = tokenizing.row_tokenizer.chat.prompt(messages, row)
        prompt = trainer.processing_class.encode(text, add_special_tokens=False)
        prompted += [(prompt, sequence) for sequence in row_sequences(trainer, stored)]
    return prompted


def _trial_rows(trainer: SproutTrainer, count: int) -> list[Row]:
    """Return the first `count` training rows, computing any reference log-probabilities for them alone."""
    first_rows = trainer.train_dataset.take(min(count, len(trainer.train_dataset)))
    if isinstance(trainer, ReferenceModelTrainer):
        first_rows = trainer.with_reference(first_rows, "train")
    return list(first_rows)


def _check_prefix(prompted: PromptedSequences) -> str | None:
    wrong = sum(sequence.ids[: len(prompt)].tolist() != prompt for prompt, sequence in prompted)
    return f"in {wrong} of {len(prompted)} sequences, it is tokenized differently" if wrong else None


def _check_answer_labels(trainer: SproutTrainer, prompted: PromptedSequences) -> str | None:
    stops = stop_tokens(trainer.model, trainer.processing_class)
    for prompt, sequence in prompted:
        if not sequence.weights[len(prompt) : len(prompt) + 1].any():
            return "an answer's first token has no label"
        if sequence.ids[-1] not in stops:
            return f"answers end in {trainer.processing_class.decode(sequence.ids[-1:])!r}, where generation won't stop"
        if not sequence.weights[-1]:
            return "the stop token has no label, so the model would never stop"
    return None


def _check_unlabelled(trainer: SproutTrainer, prompted: PromptedSequences, rows: list[Row]) -> str | None:
    stops = stop_tokens(trainer.model, trainer.processing_class)
    for prompt, sequence in prompted:
        labelled = sequence.weights[: len(prompt)] != 0
        # Earlier answers in the prompt may be trained, so a labelled span is allowed if it ends in a stop token.
        ends = sequence.ids[: len(prompt)][labelled & ~np.r_[labelled[1:], False]]
        if labelled[[0, -1]].any() or not set(ends.tolist()) <= set(stops):
            return "a token of the prompt has a label"
    inputs = trainer.model_inputs(trainer.data_collator(rows))
    padding = inputs["labels"][inputs["attention_mask"] == 0] if "attention_mask" in inputs else torch.tensor([])
    return "padding has a label" if (padding != IGNORE).any() else None


def _is_exact(trainer: SproutTrainer) -> bool:
    """Return whether the model computes in full float32, so that a batch's shape hardly affects rounding."""
    downcast = trainer.args.bf16 or trainer.args.fp16 or trainer.model.dtype != torch.float32
    return not downcast and not getattr(trainer.model, "is_loaded_in_8bit", False)


@torch.no_grad()
def _check_isolation(trainer: SproutTrainer, rows: list[Row]) -> str | None:
    inputs = trainer.model_inputs(trainer.data_collator(rows))
    sequences = to_sequences(
        inputs["input_ids"], inputs["labels"], inputs.get("attention_mask"), inputs.get("position_ids")
    )
    if not sequences:
        return "the rows have no labels that can be scored"
    model, first, second = trainer.model.eval(), sequences[0], sequences[-1]
    with trainer.accelerator.autocast():
        packed = target_logprobs(model, [first, second])[1].cpu()
        alone = model(input_ids=torch.from_numpy(second.inputs)[None].to(model.device)).logits[0].float().cpu()
    scored = torch.from_numpy(second.targets != IGNORE)
    expected = -torch.nn.functional.cross_entropy(alone, torch.from_numpy(second.targets), reduction="none")[scored]
    gap = (packed - expected).abs().mean().item()
    return None if gap < (1e-4 if _is_exact(trainer) else 0.2) else f"a neighbour moves log-probabilities by {gap:.2g}"


def _check_accumulation(trainer: SproutTrainer, rows: list[Row]) -> str | None:
    trainer.accelerator.scaler = None  # fp16's first loss scale is meant to overflow
    trainer.model.train()
    for module in trainer.model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.eval()  # so that equal computations give equal numbers
    usual_tokens = trainer.patch.head.chunk_tokens

    speed_up(trainer, micro_batch_tokens=1)
    groups = trainer.cut([rows])
    if not trainer.keeps_batches:
        groups = [[row] for group in groups for row in group]
    accumulated = _gradient(trainer, groups)

    speed_up(trainer, micro_batch_tokens=2**31)
    whole = _gradient(trainer, trainer.cut([rows]))

    speed_up(trainer, micro_batch_tokens=usual_tokens)  # the estimate times the run's own micro-batches
    gap = ((accumulated - whole).norm() / whole.norm().clamp(min=1e-12)).item()
    return None if gap < (1e-3 if _is_exact(trainer) else 0.4) else f"they differ by {gap:.1%}"


def _gradient(trainer: SproutTrainer, groups: list[list[Row]]) -> torch.Tensor:
    """Return, as one vector, the gradient of an update whose micro-batches are `groups`."""
    trainer.accumulate_groups(trainer.model, groups)
    parts = [parameter.grad.flatten() for parameter in trainer.model.parameters() if parameter.grad is not None]
    trainer.model.zero_grad()
    return torch.cat(parts)


def estimate_cost(trainer: SproutTrainer, fraction_read: float = 1.0) -> Cost:
    """Time a few real steps, cut down to a few micro-batches each, and scale them to the whole run."""
    args = trainer.args
    row_tokens = (sequence_lengths(trainer, trainer.train_dataset) - 1).sum(0).mean()
    count = min(args.rows_per_update, math.ceil(4 * max(trainer.patch.head.chunk_tokens, 512) / row_tokens))
    trial = _trial_rows(trainer, args.per_device_train_batch_size if trainer.keeps_batches else count)
    optimizer = trainer.create_optimizer()
    passes, updates = [], []  # the seconds that each took
    if args.activation_checkpointing:
        trainer.model.activation_checkpointing_enable()
    for _ in range(_TIMED_STEPS):
        started = time.perf_counter()
        tokens = trainer.accumulate(trainer.model, [trial])["tokens"]
        passes.append(time.perf_counter() - started)
        float(torch.nn.utils.clip_grad_norm_(trainer.model.parameters(), 1.0))
        optimizer.step()
        optimizer.zero_grad()
        updates.append(time.perf_counter() - started - passes[-1])
    per_token = float(np.median(passes)) / tokens

    rows = len(trainer.train_dataset) / fraction_read
    per_epoch = math.ceil(rows / args.rows_per_update)
    steps = args.max_steps if args.max_steps > 0 else math.ceil(args.num_train_epochs * per_epoch)
    trained = steps * rows / per_epoch * row_tokens
    if trainer.replay_dataset:
        trained += (
            steps * args.replay_rows * np.mean([len(row["labels"]) for row in islice(trainer.replay_dataset, 100)])
        )
    # A pass without gradients costs about a third of one with them.
    passes_each = 2 if getattr(trainer, "calculate_KL", False) else 1
    only_forward = passes_each * rows * row_tokens if getattr(trainer, "precompute_ref_logps", False) else 0
    if args.eval_strategy != "no":
        interval = args.eval_steps if args.eval_steps >= 1 else args.eval_steps * steps
        validations = 1 + math.ceil(steps / per_epoch) + steps // interval
        only_forward += validations * sequence_lengths(trainer, trainer.eval_dataset).sum()
    seconds = (trained + only_forward / 3) * per_token + steps * float(np.median(updates))
    return Cost(steps, seconds, trained / seconds, peak_memory(args.device))


def peak_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def run_grpo_trial(trainer: SproutGRPOTrainer, fraction_read: float) -> Trial:
    """Run a few GRPO steps without updating the weights, check their rewards, and estimate the run's cost."""
    args = trainer.args
    trainer.current_gradient_accumulation_steps = args.gradient_accumulation_steps
    groups: list[Group] = []
    steps = []
    batches = iter(trainer.get_train_dataloader())
    started = time.perf_counter()
    while len(groups) < _MIN_TRIAL_GROUPS:
        update = list(islice(batches, args.gradient_accumulation_steps))
        if not update:
            break
        for batch in update:
            trainer.accelerator.sync_gradients = batch is update[-1]
            trainer.training_step(trainer.model, batch)
        trainer.model.zero_grad()
        trainer.state.global_step += 1
        groups += trainer.groups
        steps.append(trainer.flow.step_metrics)
    step_seconds = (time.perf_counter() - started) / len(steps)

    ended = any(step["completions/clipped_ratio"] < 1 for step in steps)
    checks = [
        Check("the rewards tell completions apart", describe_ties(groups)),
        Check("completions end by themselves", None if ended else "none did; raise --max_completion_length"),
    ]
    per_epoch, total = trainer.planned_steps()
    total = total if args.max_steps > 0 else math.ceil(total / fraction_read)
    held_out = 0
    if args.eval_strategy != "no":
        held_out = len(trainer.eval_dataset or ()) * trainer.num_generations_eval
    validations = 1 + math.ceil(total / per_epoch)
    # Validation completions are sampled and scored but not trained on, so each counts as 0.7 of a trained one.
    seconds = step_seconds * (total + validations * 0.7 * held_out / args.rows_per_update)
    rate = sum(step["tokens"] for step in steps) / len(steps) / step_seconds
    return Trial(groups, checks, Cost(total, seconds, rate, peak_memory(args.device)))
