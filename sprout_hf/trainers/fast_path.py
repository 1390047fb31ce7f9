"""The step that all trainers share, and the one place that overrides the internals of `Trainer`."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from datasets import Dataset
from peft import PeftModel
from torch import Tensor
from transformers import PrinterCallback, ProgressCallback, Trainer

from sprout_hf.engine.forward import balanced_groups, micro_batch_tokens, target_logprobs
from sprout_hf.engine.lanes import LANES, Lanes, suits_lanes
from sprout_hf.errors import SproutError
from sprout_hf.progress import progress_bar
from sprout_hf.runs.examples import data_seed
from sprout_hf.trainers.batches import Batches, Item, Totals, read_items
from sprout_hf.trainers.muon import MuonWithAdamW

Result = TypeVar("Result")
Scores = Sequence[tuple[Tensor, ...]]  # for each item, each document's log-probabilities


class FastPath(Trainer):
    """Runs each update as unpadded micro-batches. A subclass supplies `losses`.

    The data sets are those of `load_examples`. TRL's own preparation and loss are not used: they cut long rows,
    compute on padding and score every position.
    """

    placeholder_row: dict[str, Any]  # what TRL's constructor prepares in place of the real rows
    figure_names: tuple[str, ...] = ("loss", "replay_loss")

    def __init__(
        self,
        model: Any,
        args: Any,
        train_dataset: Dataset,
        eval_dataset: Dataset | None = None,
        replay_dataset: Dataset | None = None,
        **kwargs: Any,
    ) -> None:
        if eval_dataset is None:
            args.eval_strategy = type(args.eval_strategy)("no")
        if args.dataloader_drop_last and len(train_dataset) < args.per_device_train_batch_size * args.world_size:
            raise SproutError("--dataloader_drop_last leaves no batch: the data has fewer rows than one")
        placeholder = Dataset.from_list([self.placeholder_row])
        super().__init__(
            model=model, args=args, train_dataset=placeholder, eval_dataset=eval_dataset and placeholder, **kwargs
        )
        self.train_dataset, self.eval_dataset, self.replay_dataset = train_dataset, eval_dataset, replay_dataset
        # TRL's patch of `forward` would outlive training, and make a copy of the model use the original's weights.
        vars(model.get_base_model() if isinstance(model, PeftModel) else model).pop("forward", None)
        self.remove_callback(PrinterCallback)
        self.remove_callback(ProgressCallback)
        self.micro_batch_tokens: int = args.micro_batch_tokens or micro_batch_tokens(self.model)
        self.unlogged_steps: list[dict[str, float]] = []
        self.before_micro_batch: Callable[[], None] = lambda: None
        self.save_checkpoint: Callable[[], None] = lambda: None
        self._lanes: Lanes | None = None
        self._step_started: float | None = None
        self._checkpoint_parent: Path | None = None

    def losses(self, items: Sequence[Item], scores: Scores, totals: Totals, split: str) -> dict[str, Tensor]:
        """These items' share of the update's `loss`, and of any other figure to log."""
        raise NotImplementedError

    # The step

    def accumulate(self, model: Any, items: Sequence[Item], split: str) -> dict[str, float]:
        """The figures of `items` as one batch. With gradients enabled, also its gradient."""
        totals, processes = Totals.of(items), self.args.world_size

        def work(batch: list[Item], scores: Scores, counts: bool) -> dict[str, Tensor]:
            shares = self._shares(batch, scores, totals, split)
            if torch.is_grad_enabled():
                loss = shares["loss"] + self.args.replay_weight * shares["replay_loss"]
                self.accelerator.backward(loss * (processes * counts))  # DDP averages where a sum is wanted
            return {name: share.detach() * counts for name, share in shares.items()}

        results = self.map_scores(model, items, work, "Validating" if split == "eval" else None)
        names = self.figure_names
        sums = torch.stack([torch.stack([result[name] for name in names]) for result in results]).sum(0)
        figures = dict(zip(names, self.accelerator.reduce(sums, "sum").tolist(), strict=True))
        return {name: value for name, value in figures.items() if name != "replay_loss" or totals.replay_weight}

    def _shares(self, batch: list[Item], scores: Scores, totals: Totals, split: str) -> dict[str, Tensor]:
        shares = dict.fromkeys(self.figure_names, scores[0][0].new_zeros(()))
        if task := [(item, score) for item, score in zip(batch, scores, strict=True) if not item.replay]:
            shares |= self.losses([item for item, _ in task], [score for _, score in task], totals, split)
        if replay := [score[0] for item, score in zip(batch, scores, strict=True) if item.replay]:
            shares["replay_loss"] = -torch.cat(replay).sum() / totals.replay_weight
        return shares

    def map_scores(
        self,
        model: Any,
        items: Sequence[Item],
        work: Callable[[list[Item], Scores, bool], Result],
        description: str | None,
    ) -> list[Result]:
        """Call `work` on this process's micro-batches. One that is only there to keep ranks in step does not count."""
        processes = self.args.world_size
        sizes = [item.tokens for item in items]
        groups = balanced_groups(sizes, self.micro_batch_tokens, LANES if self._lanes else processes)
        groups = [group for group in groups if group or processes > 1][self.args.process_index :: processes]

        def run(model: Any, group: list[int]) -> Result:
            self.before_micro_batch()
            batch = [items[index] for index in group or [0]]
            defer = processes > 1 and group is not groups[-1]
            with self.accelerator.no_sync(model) if defer else nullcontext():
                logprobs = iter(target_logprobs(model, [document for item in batch for document in item.documents]))
                result = work(batch, [tuple(islice(logprobs, len(i.documents))) for i in batch], bool(group))
            bar.update()
            return result

        with progress_bar(description, len(groups), "batch") as bar:
            return self._lanes.map(run, groups) if self._lanes else [run(model, group) for group in groups]

    @contextmanager
    def lanes(self) -> Iterator[None]:
        args = self.args
        if (
            self._lanes
            or args.world_size > 1
            or args.bf16
            or args.activation_checkpointing
            or not suits_lanes(self.model)
        ):
            yield
            return
        self._lanes = Lanes(self.model)
        try:
            yield
        finally:
            self._lanes.close()
            self._lanes = None

    def train(self, *args: Any, **kwargs: Any) -> Any:
        with self.lanes():
            return super().train(*args, **kwargs)

    def get_train_dataloader(self) -> Batches:
        size = self.args.per_device_train_batch_size * self.args.world_size
        return Batches(self.train_dataset, size, data_seed(self.args), self.args.dataloader_drop_last)

    def get_resumed_dataloader(self, dataloader: Batches, num_batches: int) -> Batches:
        return dataloader.skip(num_batches)

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(len(self.get_train_dataloader()) / self.args.gradient_accumulation_steps)

    @property
    def total_steps(self) -> int:
        args = self.args
        return args.max_steps if args.max_steps > 0 else math.ceil(args.num_train_epochs * self.steps_per_epoch)

    def get_batch_samples(self, epoch_iterator: Iterator, num_batches: int, device: Any) -> tuple[list[dict], None]:
        """All rows of the update go in its last batch, since micro-batches are cut by tokens and not by rows."""
        self._step_started = time.perf_counter()
        batches = list(islice(epoch_iterator, num_batches))
        items = read_items(self.train_dataset, np.concatenate(batches).tolist())
        seeds = np.random.default_rng([self.args.seed, self.state.global_step])
        if self.replay_dataset is not None:
            windows = seeds.integers(len(self.replay_dataset), size=self.args.replay_rows)
            items += read_items(self.replay_dataset, windows.tolist(), replay=True)
        return [*({} for _ in batches[1:]), {"items": items, "seed": int(seeds.integers(2**31))}], None

    def training_step(self, model: Any, inputs: dict, num_items_in_batch: None = None) -> Tensor:
        if inputs:
            if not model.training:
                model.train()
            if callable(getattr(self.optimizer, "train", None)):
                self.optimizer.train()
            torch.manual_seed(inputs["seed"] + self.args.process_index)  # so that a step can be run again
            figures = self.accumulate(model, inputs["items"], "train")
            if not self.args.fp16:  # there, an overflow only skips the step and lowers the scale
                self._require_finite("loss", sum(figures.values()), self.state.global_step + 1)
            self._step_figures = figures | {"tokens": sum(item.tokens for item in inputs["items"])}
        return torch.tensor(self._step_figures["loss"] if inputs else 0.0, device=self.args.device)

    def _get_grad_norm(self, model: Any, grad_norm: Any = None) -> Any:
        grad_norm = super()._get_grad_norm(model, grad_norm)
        if not self.args.fp16 or self.accelerator.scaler.get_scale() < 1:  # no scale would help any more
            self._require_finite("gradient", float(grad_norm), self.state.global_step + 1)
        return grad_norm

    def _require_finite(self, what: str, value: float, step: int) -> None:
        if not math.isfinite(value):
            raise SproutError(f"the {what} is not finite at step {step}; no checkpoint holds it. Try a lower rate")

    def create_optimizer(self, model: Any = None) -> torch.optim.Optimizer:
        if self.optimizer is None and self.args.optim == "muon":
            if self.is_fsdp_enabled:
                raise SproutError("--optim muon needs whole matrices, so it cannot run under FSDP")
            self.optimizer: Any = MuonWithAdamW(model or self.model, self.args)
        return super().create_optimizer(model)

    # Validation and logs

    def evaluate(self, eval_dataset: Any = None, ignore_keys: Any = None, metric_key_prefix: str = "eval") -> dict:
        if eval_dataset is not None or self.eval_dataset is None:
            raise SproutError("this trainer validates on the eval_dataset that it was built with")
        self.model_wrapped.eval()
        with torch.no_grad(), self.lanes():
            items = read_items(self.eval_dataset, range(len(self.eval_dataset)))
            figures = self.accumulate(self.model_wrapped, items, "eval")
        self._require_finite("validation loss", figures["loss"], self.state.global_step)
        metrics = {f"{metric_key_prefix}_{name}": value for name, value in figures.items()}
        self.log(metrics)
        self.control: Any = self.callback_handler.on_evaluate(self.args, self.state, self.control, metrics)
        return metrics

    def _maybe_log_save_evaluate(self, *args: Any, **kwargs: Any) -> None:
        if self._step_started is not None:
            self.unlogged_steps.append(self._step_figures | {"seconds": time.perf_counter() - self._step_started})
            self._step_started = None
            step, control = self.state.global_step, self.control
            if step % self.steps_per_epoch == 0 or step == self.state.max_steps:
                control.should_evaluate = self.args.eval_strategy != "no"
                control.should_log = control.should_save = True
            control.should_save |= control.should_evaluate  # so that the best step has a checkpoint
            super()._maybe_log_save_evaluate(*args, **kwargs)

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        """Averages come from `unlogged_steps`, which checkpoints keep, so that a resume leaves the log as it was."""
        if "train_runtime" in logs:
            return
        if "loss" in logs:
            sums: dict[str, float] = defaultdict(float)
            for name, value in (figure for step in self.unlogged_steps for figure in step.items()):
                sums[name] += value
            tokens, seconds = sums.pop("tokens"), sums.pop("seconds")
            logs |= {name: total / len(self.unlogged_steps) for name, total in sums.items()}
            logs |= {"tokens": tokens, "tokens_per_second": tokens / seconds}
            if self.args.fp16:
                logs["loss_scale"] = self.accelerator.scaler.get_scale()
            self.unlogged_steps.clear()
        Trainer.log(self, logs)

    # Saving and uploading belong to `Run`, which makes them atomic.

    def write_checkpoint(self, parent: Path) -> Path:
        """Transformers' checkpoint of this step, in a new folder under `parent`."""
        self._checkpoint_parent, push = parent, self.args.push_to_hub
        self.args.push_to_hub = False
        try:
            Trainer._save_checkpoint(self, self.model_wrapped, None)
        finally:
            self._checkpoint_parent, self.args.push_to_hub = None, push
        return parent / f"checkpoint-{self.state.global_step}"

    def write_model(self, folder: Path) -> None:
        self.save_model(str(folder), _internal_call=True)

    def load_weights(self, checkpoint: Path) -> None:
        self._load_from_checkpoint(str(checkpoint))

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        self.save_checkpoint()
        self.control.should_save = False

    def _get_output_dir(self, trial: Any) -> str:
        return str(self._checkpoint_parent or self.args.output_dir)

    def init_hf_repo(self, token: str | None = None) -> None:
        pass

    def _send_telemetry(self) -> None:
        pass
