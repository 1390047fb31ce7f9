"""`sprout check` for GRPO: a few real steps, with real completions and rewards. Nothing is saved."""

import math
import time
from dataclasses import dataclass
from itertools import islice

from sprout_hf.runs.completions import describe_ties
from sprout_hf.runs.preflight import Check, Cost, peak_memory
from sprout_hf.trainers.generations import Group
from sprout_hf.trainers.grpo import SproutGRPOTrainer

_GROUPS = 6  # at least


@dataclass(frozen=True)
class Trial:
    groups: list[Group]
    checks: list[Check]
    cost: Cost


def try_rollouts(trainer: SproutGRPOTrainer, share_read: float) -> Trial:
    args, groups, steps = trainer.args, list[Group](), []
    trainer.current_gradient_accumulation_steps = size = args.gradient_accumulation_steps
    batches, started = iter(trainer.get_train_dataloader()), time.perf_counter()
    while len(groups) < _GROUPS and (update := list(islice(batches, size))):
        for batch in update:
            trainer.accelerator.sync_gradients = batch is update[-1]
            trainer.training_step(trainer.model, batch)
        trainer.model.zero_grad()
        trainer.state.global_step += 1
        groups += trainer.groups
        steps.append(trainer.schedule.step)
    each = (time.perf_counter() - started) / len(steps)

    ended = any(step["completions/clipped_ratio"] < 1 for step in steps)
    checks = [
        Check("the rewards tell completions apart", describe_ties(groups)),
        Check("completions end by themselves", None if ended else "none did; raise --max_completion_length"),
    ]
    per_epoch, total = trainer.planned_steps()
    total = total if args.max_steps > 0 else math.ceil(total / share_read)
    held_out = len(trainer.eval_dataset or ()) * trainer.num_generations_eval * (args.eval_strategy != "no")
    # A validation's completions are sampled and scored, and not trained on.
    seconds = each * (total + (1 + math.ceil(total / per_epoch)) * 0.7 * held_out / args.rows_per_update)
    rate = sum(step["tokens"] for step in steps) / len(steps) / each
    return Trial(groups, checks, Cost(total, seconds, rate, peak_memory(args.device)))
