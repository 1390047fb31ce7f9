"""When the recipes log, validate and save, and what a line of their log holds."""

import time
from collections import defaultdict
from statistics import fmean

from transformers import DefaultFlowCallback, TrainerControl, TrainerState, TrainingArguments

from sprout_hf.trainers.configs import RecipeConfig

Metrics = dict[str, float]


def ends_epoch(state: TrainerState) -> bool:
    """The run's last step ends its last epoch, whole or not."""
    return float(state.epoch).is_integer() or state.global_step >= state.max_steps


class Schedule(DefaultFlowCallback):
    """`Trainer` also calls `on_epoch_end` when a run pauses. So an epoch's end is seen to at its last step instead."""

    def __init__(self, args: RecipeConfig) -> None:
        self.args = args
        self.unlogged_steps: list[Metrics] = []  # checkpoints keep them, so that a resume leaves the log as it was
        self.step: Metrics = {}
        self.step_started = 0.0

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object
    ) -> None:
        self.unlogged_steps.append(self.step | {"seconds": time.perf_counter() - self.step_started})
        super().on_step_end(args, state, control)
        args = self.args
        if ends_epoch(state):
            control.should_log |= args.logging_strategy != "no" or state.global_step >= state.max_steps
            control.should_save |= bool(args.save_on_eval) or args.save_strategy == "epoch"
            if args.eval_strategy == "epoch":
                control.should_evaluate |= args.eval_delay <= state.epoch
            elif args.eval_strategy == "steps" and args.eval_on_epoch_end:
                control.should_evaluate |= args.eval_delay <= state.global_step
        control.should_save |= bool(args.save_on_eval) and control.should_evaluate  # the best step has a checkpoint

    def on_epoch_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object
    ) -> None:
        pass

    def take_line(self, history: list[Metrics]) -> Metrics:
        """The steps since the last line, as one."""
        values = defaultdict(list)
        for name, value in (item for step in self.unlogged_steps for item in step.items()):
            values[name].append(value)
        tokens, seconds, num_tokens = values.pop("tokens"), values.pop("seconds"), values.pop("num_tokens", [])
        line = {name: fmean(own) for name, own in values.items()}
        line |= {"tokens": float(sum(tokens)), "tokens_per_second": sum(tokens) / sum(seconds)}
        # TRL's running count, unless the run began without one.
        before = next((own.get("num_tokens") for own in reversed(history) if "loss" in own), 0)
        if before is not None and len(num_tokens) == len(tokens):
            line["num_tokens"] = before + sum(num_tokens)
        self.unlogged_steps.clear()
        return line
