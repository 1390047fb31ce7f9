"""The task's part in a run: it is learnt from the rows, saved with the model, and scored at the end."""

import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

from transformers.utils import CHAT_TEMPLATE_FILE

from sprout_hf.errors import SproutError
from sprout_hf.hub.uploads import CARD
from sprout_hf.loading.names import RUN_FILE
from sprout_hf.runs.callback import RunCallback, RunContext
from sprout_hf.storage import Json, write_json, write_text
from sprout_hf.tasks.definition.files import load_task, save_task
from sprout_hf.tasks.definition.learning import learn_task
from sprout_hf.tasks.definition.task import Task
from sprout_hf.tasks.definition.templates import with_defaults
from sprout_hf.tasks.runs.cards import TaskCard
from sprout_hf.tasks.runs.held_out import chat_rows, evaluation_command, save_evaluation_rows, score_held_out
from sprout_hf.tasks.runs.trained_rows import TrainedRows
from sprout_hf.tasks.scoring.verdicts import describe_held_out
from sprout_hf.tokenization.chat import ChatFormat
from sprout_hf.tokenization.rows import Row, UnusableRecord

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
            rows=partial(chat_rows, run.examples.train),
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
        if task.kind != "text" and not task.has_preamble and "enable_thinking" not in task.chat_template_kwargs:
            # Qwen3's template trains an empty <think> block before each answer, and can put it in the prompt instead.
            quiet = {"enable_thinking": False}
            with suppress(UnusableRecord):
                if ChatFormat(tokenizer).prefills_answer_prefix(quiet):
                    task = replace(task, chat_template_kwargs=task.chat_template_kwargs | quiet)
        return {"task": asdict(task)}

    def on_begin(self, run: RunContext, record: Json) -> None:
        """Save the fingerprints of the training rows, with those of the model that the run starts from."""
        start = None if run.args.method == "pretrain" else run.trainer.processing_class.name_or_path
        trained = TrainedRows.of(start, self._is_story)
        trained = trained.with_rows(chat_rows(run.examples.train), self._is_story)
        if record.get("rows_changed"):
            trained = trained.with_unknown_rows()
        trained.save(run.args.folder)

    def on_save(self, run: RunContext, record: Json, folder: Path) -> None:
        """Save the task, and write its defaults into the chat template."""
        if not record["task"]:
            return
        task = _task_in(record)
        save_task(task, folder)
        template = with_defaults(run.trainer.processing_class, task)
        if template:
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
    if run.args.method != "sft" or run.args.eval_strategy == "no" or task.request or is_sharded:
        return
    try:
        held_out = score_held_out(run.trainer, run.examples, task, run.base)
    except SproutError as error:
        logger.warning("Note: the held-out rows are not scored: %s", error)
        return
    if held_out:
        held_out["may_be_trained"] = not TrainedRows.of(str(folder)).is_complete
        record["results"]["held_out"] = held_out
        write_text(folder / CARD, TaskCard(record).text())
        write_json(folder / RUN_FILE, record)
        logger.info("%-9s %s", "score", describe_held_out(held_out))
