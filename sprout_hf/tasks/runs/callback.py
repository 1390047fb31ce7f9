"""The task's part in a run: it is learnt from the rows, saved with the model, and scored at the end."""

import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, replace
from datetime import datetime
from functools import partial
from pathlib import Path

from transformers.utils import CHAT_TEMPLATE_FILE

from sprout_hf.errors import SproutError
from sprout_hf.hub.uploads import CARD
from sprout_hf.loading.names import HELD_OUT_FILE, RUN_FILE
from sprout_hf.runs.callback import RunCallback, RunContext
from sprout_hf.storage import Json, write_json, write_text
from sprout_hf.tasks.definition.files import load_task, save_task
from sprout_hf.tasks.definition.learning import learn_task
from sprout_hf.tasks.definition.task import Task
from sprout_hf.tasks.definition.templates import NO_THINKING, with_defaults
from sprout_hf.tasks.runs.cards import TaskCard
from sprout_hf.tasks.runs.held_out import (
    as_chats,
    chat_rows,
    continues_task,
    evaluation_command,
    new_rows,
    save_evaluation_rows,
    score_held_out,
)
from sprout_hf.tasks.runs.switching import compare_with_start, describe_comparison
from sprout_hf.tasks.runs.trained_rows import TrainedRows, fingerprint, held_out_fingerprints
from sprout_hf.tasks.scoring.verdicts import describe_held_out
from sprout_hf.tokenization.chat import ChatFormat, with_fixed_date
from sprout_hf.tokenization.rows import Row, UnusableRecord
from sprout_hf.utils.hashes import save_hashes

logger = logging.getLogger(__name__)


class TaskCallback(RunCallback):
    """Keeps a run's task in its record and beside its weights, with the rows that `sprout evaluate` needs.

    Args:
        asks_for_a_story: Says whether a user's message asks for a story. Such a prompt has no one right answer.
    """

    def __init__(self, asks_for_a_story: Callable[[str], bool]) -> None:
        self.asks_for_a_story = asks_for_a_story

    def describe(self, run: RunContext) -> Json:
        """Learn the task that the run trains. It is None if the rows are not conversations."""
        notes = run.examples.notes
        task = learn_task(
            rows=partial(new_rows, run.examples.train),
            stated=Task.from_json(run.examples.given_task),
            inherited=load_task(run.base) if run.base else Task(),
            trains_on_answers=run.args.trains_on_answers,
            notes=notes,
            asks_for_a_story=self.asks_for_a_story,
        )
        if task is None:
            return {"task": None}
        tokenizer = run.trainer.processing_class
        if task.kind == "tool_calls" and task.constrained and not ChatFormat(tokenizer).call_format({}):
            notes.append("calls are not held to a grammar, since this chat template does not write them as JSON")
        for tag_set in task.tags:
            place = f"the field {tag_set.key!r}" if tag_set.key else "each answer"
            notes.append(f"{place} is any combination of {len(tag_set.names)} tags (--tags false reads it as written)")
        if task.kind != "text" and not task.has_preamble and "enable_thinking" not in task.chat_template_kwargs:
            # Qwen3's template trains an empty <think> block before each answer, and can put it in the prompt instead.
            with suppress(UnusableRecord):
                if ChatFormat(tokenizer).prefills_answer_prefix(NO_THINKING):
                    task = replace(task, chat_template_kwargs=task.chat_template_kwargs | NO_THINKING)
        return {"task": asdict(task)}

    def on_begin(self, run: RunContext, record: Json) -> None:
        """Save the fingerprints of the training and held-out rows, with those of the model that the run starts from."""
        start = None if run.args.method == "pretrain" else run.trainer.processing_class.name_or_path
        trained = TrainedRows.of(start, self._is_story)
        trained = trained.with_rows(chat_rows(run.examples.train), self._is_story)
        if record.get("rows_changed"):
            trained = trained.with_unknown_rows()
        trained.save(run.args.folder)
        if _task_in(record).has_one_answer:
            held_out = [*chat_rows(run.examples.validation), *as_chats(run.examples.refused_validation)]
            earlier = held_out_fingerprints(start) if start else frozenset()
            save_hashes(run.args.folder / HELD_OUT_FILE, earlier.union(map(fingerprint, held_out)))

    def on_save(self, run: RunContext, record: Json, folder: Path) -> None:
        """Save the task, and write its defaults into the chat template."""
        if not record["task"]:
            return
        task = _task_in(record)
        save_task(task, folder)
        tokenizer = run.trainer.processing_class
        template = with_defaults(tokenizer, task) or tokenizer.chat_template
        if task.has_one_answer and isinstance(template, str):  # the answer to a prompt must not change with the day
            template = with_fixed_date(template, datetime.fromisoformat(run.args.began))
        if template != tokenizer.chat_template:
            write_text(folder / CHAT_TEMPLATE_FILE, template)

    def on_final_save(self, run: RunContext, record: Json, folder: Path) -> None:
        save_evaluation_rows(folder, run.examples, run.args, _task_in(record), run.base)

    def on_end(self, run: RunContext, record: Json) -> None:
        _score(run, record)
        command = evaluation_command(run.args.folder, run.base, run.args, run.examples)
        if command:
            logger.info("%-9s %s", "next", command)

    def _is_story(self, turn: Row) -> bool:
        return self.asks_for_a_story(turn["prompt"][-1]["content"])


def _task_in(record: Json) -> Task:
    return Task.from_json(record["task"] or {})


def _score(run: RunContext, record: Json) -> None:
    """Score an SFT run on its held-out rows. The model is already saved, so that an interrupt here keeps it."""
    task, folder = _task_in(record), run.args.folder
    is_sharded = run.trainer.is_fsdp_enabled or run.trainer.is_deepspeed_enabled
    # Stories have scores of their own, which take minutes.
    is_turned_off = run.args.eval_strategy == "no" and run.examples.validation is not None
    if run.args.method != "sft" or is_turned_off or task.request or is_sharded:
        return
    try:
        held_out = score_held_out(run.trainer, run.examples, task, run.base)
        comparison = compare_with_start(run, task) if continues_task(run.args, task, run.base) else None
    except SproutError as error:
        logger.warning("Note: the held-out rows are not scored: %s", error)
        return
    if held_out:
        held_out["may_be_trained"] = not TrainedRows.of(str(folder)).is_complete
        record["results"]["held_out"] = held_out
        write_text(folder / CARD, TaskCard(record).text())
        write_json(folder / RUN_FILE, record)
        logger.info("%-9s %s", "score", describe_held_out(held_out))
    if comparison:
        record["results"]["update"] = comparison
        write_json(folder / RUN_FILE, record)
        for number, line in enumerate(describe_comparison(comparison, str(run.base), Path(str(run.args.output_dir)))):
            logger.info("%-9s %s", "" if number else "update", line)
