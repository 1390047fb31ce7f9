"""Decide which of `TaskTrainingOptions` suit a run's rows, and change the tokenizer and the model for them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import cast

from datasets import Dataset
from peft import PeftModel
from transformers import PreTrainedTokenizerBase

from sprout_hf.errors import SproutError
from sprout_hf.loading.configs import adapter_config
from sprout_hf.loading.inspection import CausalLM, is_quantized, without_peft
from sprout_hf.loading.names import locate, require_reachable
from sprout_hf.runs.examples import Examples
from sprout_hf.storage import Json
from sprout_hf.tasks.definition.files import load_task
from sprout_hf.tasks.definition.learning import has_reasoning, learn_task
from sprout_hf.tasks.definition.task import Task
from sprout_hf.tasks.definition.templates import NO_THINKING, has_added_tools, with_defaults
from sprout_hf.tasks.definition.tools import argument_schemas
from sprout_hf.tasks.runs.held_out import chat_rows, new_rows
from sprout_hf.tasks.scoring.tags import tag_names
from sprout_hf.tasks.training.embeddings import adapts_embeddings, add_embeddings, trains_tokens
from sprout_hf.tasks.training.fixed_pieces import fixed_pieces
from sprout_hf.tasks.training.options import TaskTrainingOptions
from sprout_hf.tasks.training.swaps import ValueSwaps
from sprout_hf.tasks.training.vocabulary import add_answer_tokens, takes_new_entries, unlist_answer_tokens
from sprout_hf.tokenization.chat import ChatFormat, calls_of
from sprout_hf.tokenization.rows import Row, answer_of
from sprout_hf.tokenization.sequences import answer_tokens_of
from sprout_hf.trainers.configs import RecipeConfig
from sprout_hf.utils.display import counted
from sprout_hf.utils.sampling import seeded_sample

_SAMPLED_ROWS = 2000  # enough to tell a task from a chat
_FEWEST_ROWS = 100  # fewer make too few updates to learn new tokens, or tools by heart
_MOST_KEPT_ROWS = 5000  # swaps, joins and soft labels keep the rows in memory
_FEWEST_SOFT_LABELS = 10  # among fewer labels, there is little to learn about which are close
_MOST_ROWS_PER_SOFT_LABEL = 20  # with more, the model may well be better than its teacher
_LARGEST_MERGED = 10**9  # parameters; a larger model is trained with LoRA so that it need not be saved whole


@dataclass
class Adaptation:
    """What `adapt_to_task` has done."""

    notes: list[str] = field(default_factory=list)
    new_tokens: list[int] = field(default_factory=list)
    omitted_tools: list[list[Json]] = field(default_factory=list)
    template_kwargs: Json = field(default_factory=dict)  # for every row
    needs_retokenizing: bool = False

    def add_to(self, examples: Examples) -> None:
        examples.notes += self.notes
        examples.new_tokens = self.new_tokens
        examples.given_task = examples.given_task | {"omitted_tools": self.omitted_tools}


def adapt_to_task(
    examples: Examples,
    args: RecipeConfig,
    model: CausalLM,
    tokenizer: PreTrainedTokenizerBase,
    asks_for_a_story: Callable[[str], bool],
) -> Adaptation:
    """Prepare `model` and `tokenizer` for the task of the `examples`, and set the options in `args` that apply."""
    if trains_tokens(model) and answer_tokens_of(tokenizer):  # TRL's copy of it, as a reference, would lack them
        raise SproutError(
            f"{tokenizer.name_or_path} is an adapter with answer tokens, which cannot be trained further; "
            "start from its finished run, or merge it with `sprout export`"
        )
    if args.method != "sft" or not isinstance(args, TaskTrainingOptions):
        return Adaptation()
    inherited = load_task(tokenizer.name_or_path)
    task = _one_turn_task(examples, inherited, asks_for_a_story)
    planner = _Planner(examples, args, model, tokenizer, task, inherited)
    planner.disable_thinking()
    planner.add_answer_tokens()
    planner.omit_tools()
    planner.swap_values()
    planner.join_rows()
    planner.add_soft_labels()
    return planner.done


def _one_turn_task(examples: Examples, inherited: Task, asks_for_a_story: Callable[[str], bool]) -> Task:
    """Return the rows' task if each has one answer of labels, JSON or calls, and otherwise the task of free text."""
    train, stated = cast(Dataset, examples.train), Task.from_json(examples.given_task)

    def learn(rows: Dataset) -> Task:
        task = learn_task(partial(new_rows, rows), stated, inherited, True, asks_for_a_story=asks_for_a_story)
        if not task or task.kind == "text" or not task.one_turn:
            return Task()
        return task if all(len(row["completion"]) == 1 for row in chat_rows(rows)) else Task()

    if len(train) > _SAMPLED_ROWS and learn(train.select(seeded_sample(range(len(train)), _SAMPLED_ROWS))) == Task():
        return Task()
    return learn(train)


class _Planner:
    """Has a method for each option, which applies it if it is on, and adds to `done`."""

    def __init__(
        self,
        examples: Examples,
        args: RecipeConfig,
        model: CausalLM,
        tokenizer: PreTrainedTokenizerBase,
        task: Task,
        inherited: Task,
    ) -> None:
        self.args, self.model, self.tokenizer = args, model, tokenizer
        self.task, self.inherited = task, inherited
        self.train = cast(Dataset, examples.train)
        self.count = len(self.train) / examples.fraction_read
        self.continues = task.kind == inherited.kind != "text"  # whether it was taught this kind of answer
        self.done = Adaptation()

    def _rows(self) -> Iterator[Row]:
        return chat_rows(None if self.task.kind == "text" else self.train)

    def _resolve(self, flag: str, by_default: bool, obstacles: dict[str, object]) -> bool:
        """Set `flag` if the user has not, and return it. `obstacles` maps each reason against it to its truth."""
        args = self.args
        obstacles = {
            "these rows are not a one-turn task with labels, tags, JSON or tool calls": self.task.kind == "text",
            "it needs a Run, as in the recipes": not cast(TaskTrainingOptions, args).is_in_run,
        } | obstacles
        obstacle = next((sentence for sentence, is_true in obstacles.items() if is_true), None)
        if getattr(args, flag) is None or args.is_unset(flag):
            # On a resume, a flag that was on has already been taken from the record.
            args.set_default(flag, True if by_default and not obstacle and not args.recorded else None)
        elif getattr(args, flag) and obstacle:
            raise SproutError(f"--{flag} true cannot be used, since {obstacle}; leave it out")
        return bool(getattr(args, flag))

    def disable_thinking(self) -> None:
        """SmolLM3's prompt asks for reasoning unless it is told otherwise, which these answers would contradict."""
        args = cast(TaskTrainingOptions, self.args)
        if args.disable_thinking is None and args.is_in_run and not self.args.recorded:
            args.set_default("disable_thinking", self._asks_for_reasoning_in_vain() or None)
        if args.disable_thinking:
            self.done.template_kwargs, self.done.needs_retokenizing = NO_THINKING, True
            self.done.notes.append("the chat template's thinking is off (--disable_thinking false leaves it on)")

    def _asks_for_reasoning_in_vain(self) -> bool:
        chat, rows = ChatFormat(self.tokenizer), partial(chat_rows, self.train)
        if not self.tokenizer.chat_template or not chat.changes_prompt(NO_THINKING):
            return False
        if chat.prefills_answer_prefix(NO_THINKING):  # the rows have the same tokens either way
            return False
        return not has_reasoning(rows) and not any("chat_template_kwargs" in row for row in rows())

    def add_answer_tokens(self) -> None:
        args, model, tokenizer, task = self.args, self.model, self.tokenizer, self.task
        if answer_tokens_of(tokenizer) and not self.continues:
            unlist_answer_tokens(tokenizer)  # the label "no" must not be cut out of another task's answers
            self.done.needs_retokenizing = True
            self.done.notes.append("these rows are not the model's kind of task, so its answer tokens are not used")
        obstacles: dict[str, object] = {
            "no grammar lists the labels, keys or tools of these answers": not task.constrained,
            "the answers open with reasoning": task.has_preamble and task.kind != "tool_calls",
            "this kind of tokenizer takes no new entries": not takes_new_entries(tokenizer),
            "the adapter already trains the embeddings": adapts_embeddings(model),
            "the model has code of its own": type(without_peft(model)).__module__.startswith("transformers_modules"),
            "a sharded model cannot take new tokens": args.fsdp or args.deepspeed or args.parallelism_config,
        }
        is_lora = isinstance(model, PeftModel)
        is_large = is_quantized(model) or model.num_parameters() > _LARGEST_MERGED
        must_stay_an_adapter = is_lora and (is_large or adapter_config(tokenizer.name_or_path))
        # A model that has learnt to spell its answers goes on spelling them.
        helps = bool(answer_tokens_of(tokenizer)) if self.continues else self.count >= _FEWEST_ROWS
        if not self._resolve("answer_tokens", helps and not must_stay_an_adapter, obstacles):
            return
        listed = answer_tokens_of(tokenizer)
        new = add_answer_tokens(tokenizer, fixed_pieces(task, self._rows(), ChatFormat(tokenizer), listed))
        self.done.needs_retokenizing |= answer_tokens_of(tokenizer) != listed
        if not new:
            return
        add_embeddings(model, tokenizer, new)
        self.done.new_tokens = list(new)
        what = {"json": "keys and fixed values", "tool_calls": "tools and their keys"}.get(task.kind, task.kind)
        merged = ", so the adapter is saved merged into its base" if is_lora else ""
        self.done.notes.append(
            f"the {what} get {counted(len(new), 'new token')}{merged} (--answer_tokens false adds none)"
        )

    def omit_tools(self) -> None:
        task, inherited = self.task, self.inherited
        if inherited.omitted_tools and cast(TaskTrainingOptions, self.args).omit_tools is False:
            raise SproutError("the model knows its tools by heart, so --omit_tools false needs to start from its base")
        own_sets: list[list[Json]] = []  # of those that the rows have, the first two
        known = {name for tools in inherited.omitted_tools for name in argument_schemas(tools)}
        for row in new_rows(self.train) if task.tools else ():
            tools = row.get("tools") or task.tools
            if len(own_sets) < 2 and tools not in own_sets:
                own_sets.append(tools)
            known.update(call["name"] for call in calls_of(row["completion"][0]))
        uncalled = sorted(argument_schemas(task.tools).keys() - known)
        obstacles: dict[str, object] = {
            "the rows do not all have the same tools": len(own_sets) != 1,
            f"no row calls {', '.join(uncalled)}": uncalled,
        }
        # `pipeline` and vLLM give an adapter its base's chat template, which would list the tools if it can.
        is_adapter = isinstance(self.model, PeftModel) and not self.done.new_tokens
        helps = self.count >= _FEWEST_ROWS and (not is_adapter or has_added_tools(self.tokenizer))
        # A model that has learnt its calls from a list of tools goes on with that list.
        if not self._resolve("omit_tools", bool(inherited.omitted_tools) if self.continues else helps, obstacles):
            return
        omitted = list(inherited.omitted_tools)
        for tools in (own_sets[0], task.tools):  # the task also has the tools of the runs before this one
            if tools not in omitted:
                omitted.append(tools)
        self.tokenizer.chat_template = with_defaults(self.tokenizer, replace(task, omitted_tools=omitted))
        self.done.omitted_tools, self.done.needs_retokenizing = omitted, True
        self.done.notes.append(
            f"the prompts leave out their {counted(len(task.tools), 'tool')}, which the model learns by heart "
            "(--omit_tools false lists them)"
        )

    def swap_values(self) -> None:
        args = self.args
        is_wanted = cast(TaskTrainingOptions, args).swap_values or self.count <= _MOST_KEPT_ROWS
        swappable = len(ValueSwaps(self._rows()).swappable) if is_wanted else 0
        obstacles: dict[str, object] = {
            "no two rows copy different values into the same field": not swappable,
            "packed or weighted rows cannot change": getattr(args, "packing", False) or args.token_weigher,
        }
        if self._resolve("swap_values", True, obstacles):
            self.done.notes.append(
                f"in each epoch, {swappable:,} of {len(self.train):,} rows swap the values that they copy with other "
                "rows (--swap_values false leaves them)"
            )

    def join_rows(self) -> None:
        args, tags = self.args, self.task.tags
        obstacles: dict[str, object] = {
            "the answers are not tags alone": not tags or tags[0].key,
            "the rows swap their values": cast(TaskTrainingOptions, args).swap_values,
            "packed or weighted rows cannot change": getattr(args, "packing", False) or args.token_weigher,
        }
        # Joins cost accuracy where the rows already show which tags go together. No row shows that for a new tag.
        has_new_tags = self.continues and tag_names(tags) > tag_names(self.inherited.tags)
        if self._resolve("join_rows", has_new_tags and self.count <= _MOST_KEPT_ROWS, obstacles):
            self.done.notes.append(
                "in each epoch, half of the rows are joined with another, and get the tags of both "
                "(--join_rows false leaves them)"
            )

    def add_soft_labels(self) -> None:
        args, options = self.args, cast(TaskTrainingOptions, self.args)
        labels = set(map(answer_of, self._rows())) if self.task.kind == "labels" else set()
        changes_to_the_loss = (
            args.label_smoothing_factor,
            args.neftune_noise_alpha,
            args.token_weigher,
            getattr(args, "loss_type", None) == "dft",
            getattr(args, "completion_only_loss", None) is False,
        )
        obstacles: dict[str, object] = {
            "the answers are not labels with a token each": not labels <= answer_tokens_of(self.tokenizer).keys(),
            "there are fewer than two labels": len(labels) < 2,
            "another flag changes the loss": any(changes_to_the_loss),
            "the rows are packed": getattr(args, "packing", False),
            "it needs a single process": args.world_size > 1,
            "a router has a loss of its own": getattr(self.model.config, "num_local_experts", 0),
        }
        most_rows = min(_MOST_ROWS_PER_SOFT_LABEL * len(labels), _MOST_KEPT_ROWS)
        helps = len(labels) >= _FEWEST_SOFT_LABELS and self.count <= most_rows and not self.continues
        if not self._resolve("soft_labels", helps, obstacles):
            return
        is_default = args.is_unset("embedding_model") and not args.recorded
        if options.embedding_model == "none" or (is_default and not self._may_download(options.embedding_model)):
            args.set_default("embedding_model", None)
        features = f"TF-IDF or {options.embedding_model}" if options.embedding_model else "TF-IDF"
        self.done.notes.append(
            f"the model also learns the soft labels of a classifier on {features} (--soft_labels false does without)"
        )

    def _may_download(self, name: str | None) -> bool:
        """Return whether `name` can be had from the Hub or its cache. A run on a local model never asks the Hub."""
        if not name or Path(locate(self.tokenizer.name_or_path)).is_dir():
            return False
        try:
            require_reachable(name)
        except SproutError:
            return False
        return True
