"""Render conversations with a chat template, and find the prompt, the trained answers and what the template leaves out.

A template is an arbitrary program, so its habits are learned by rendering small probe conversations.
"""

import inspect
import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property, lru_cache
from itertools import accumulate, pairwise, takewhile

from transformers import PreTrainedTokenizerBase

from sprout_hf.errors import SproutError, first_line
from sprout_hf.tokenization.rows import REASONING, Message, Note, Row, UnusableRecord, message

MAX_ANSWERS = 256  # the limit for a conversation in which each answer must be rendered with its whole history
_FEW_ANSWERS = 16  # with more answers than this, rendering them in pieces is tried first
_QUOTED_LENGTH = 120  # how many characters of omitted text a note quotes
MARK = "Zq7mark7qZ"  # stands in for a text, to see where the template puts it
_NAME = "Zq7name7qZ"  # the same for a text that has to pass through `exchange`, which uses `MARK` itself
_QUESTION, _ANSWER = message("user", "Zq7ask7qZ"), message("assistant", MARK)
_CALL = {"id": "a1b2c3d4e", "type": "function", "function": {"name": MARK, "arguments": {"a": 1}}}
_CALLING = message("assistant", "") | {"tool_calls": [_CALL]}
_RESULT = message("tool", "1") | {"tool_call_id": _CALL["id"]}
_THOUGHT = re.compile(r"\s*+(?:<think>\s*+)?(.*?</think>\s*)", re.S)
_RESERVED = set(inspect.signature(PreTrainedTokenizerBase.apply_chat_template).parameters) - {"tools", "documents"}


@dataclass(frozen=True)
class MessageLayout:
    """The layout in which a template expects its messages."""

    parts: bool = False  # content as a list of parts, as vision models have it
    text_arguments: bool = False  # a tool call's arguments as JSON text

    def convert(self, turn: Message) -> Message:
        if self.text_arguments and "tool_calls" in turn:
            calls = []
            for call in turn["tool_calls"]:
                arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
                calls.append(call | {"function": call["function"] | {"arguments": arguments}})
            turn = turn | {"tool_calls": calls}
        return turn | {"content": [{"type": "text", "text": turn["content"]}]} if self.parts else turn


@dataclass(frozen=True)
class Exchange:
    """A rendered prompt, and the rendered answer that is trained after it."""

    prompt: str
    answer: str  # it ends with a stop token

    @property
    def text(self) -> str:
        return self.prompt + self.answer


@dataclass(frozen=True)
class CallFormat:
    """The text that a template writes around a tool call whose arguments are JSON."""

    opening: str  # before the tool's name
    middle: str  # between the name and the arguments
    closing: str
    separator: str | None  # from one call's arguments to the next one's name, if the template takes several


class ChatFormat:
    """A tokenizer's chat template. A template that prints today's date is given `date`.

    The `row` argument of each method supplies the conversation's `tools`, `documents` and `chat_template_kwargs`.
    """

    def __init__(self, tokenizer: PreTrainedTokenizerBase, date: datetime | None = None) -> None:
        self.tokenizer, self.date = tokenizer, date or datetime.now()

    def prompt(self, messages: list[Message], row: Row) -> str:
        return self.render(messages, row, add_generation_prompt=True)

    def render(self, messages: list[Message], row: Row, add_generation_prompt: bool = False) -> str:
        return self._render(messages, row, add_generation_prompt, self.layout)

    def exchange(self, messages: list[Message], row: Row) -> Exchange:
        """Render the last answer and its prompt. The answer keeps its text, even where the template would change it."""
        earlier, turn = messages[:-1], messages[-1]
        prompt, whole = self.prompt(earlier, row), self.render(messages, row)
        if whole.startswith(prompt) and not (_opens_thought(prompt) and _THOUGHT.match(turn["content"])):
            answer = whole[len(prompt) :]
            if turn["content"] not in answer and not _only_rearranged(turn["content"], answer):
                marked = self.render([*earlier, turn | {"content": MARK}], row)
                continues = marked.startswith(prompt)
                answer = marked[len(prompt) :] if continues else self._answer_alone(messages, row, prompt)
        else:
            answer = self._answer_alone(messages, row, prompt)
        return Exchange(prompt, self._end_at_stop(answer.replace(MARK, turn["content"]), "tool_calls" in turn))

    def exchanges(self, messages: list[Message], ends: list[int], row: Row) -> Iterable[Exchange]:
        """Render the exchange of `messages[:end]` for each of `ends`."""
        if len(ends) > _FEW_ANSWERS and (pieced := self._exchanges_in_pieces(messages, ends, row)):
            return pieced
        if len(ends) > MAX_ANSWERS:
            cause = f"{len(ends):,} answers, over the limit of {MAX_ANSWERS} for a template that rewrites earlier turns"
            raise UnusableRecord(cause, "over_context")
        return (self.exchange(messages[:end], row) for end in ends)

    def _exchanges_in_pieces(self, messages: list[Message], ends: list[int], row: Row) -> Iterator[Exchange] | None:
        """Render each exchange with only the first as its history, which takes linear time instead of quadratic.

        Return None if the pieces do not add up to the whole conversation.
        """
        first, pieces = self.exchange(head := messages[: ends[0]], row), []
        for start, end in pairwise(ends):
            exchange = self.exchange(head + messages[start:end], row)
            if not exchange.prompt.startswith(first.text):
                return None
            pieces.append(Exchange(exchange.prompt.removeprefix(first.text), exchange.answer))
        if "".join(piece.text for piece in (first, *pieces)) != self.exchange(messages[: ends[-1]], row).text:
            return None
        return accumulate(pieces, lambda last, piece: Exchange(last.text + piece.prompt, piece.answer), initial=first)

    def with_reasoning(self, prompt: str | list[Message], row: Row, ids: list[int]) -> str:
        """Decode an answer with its whole <think> block, whose tags may be special tokens or open in the prompt."""
        opened = _opens_thought(prompt if isinstance(prompt, str) else self.prompt(prompt, row))
        return "<think>" * opened + str(self.tokenizer.decode(ids))

    def around_answer(self, row: Row, calls: int = 0) -> tuple[str, str]:
        """Return what is trained before and after an answer, or the name in its last call, up to the stop token."""
        call = _CALL | {"function": {"name": _NAME, "arguments": {"a": 1}}}
        turn = _CALLING | {"tool_calls": [call] * calls} if calls else message("assistant", _NAME)
        before, _, after = self.exchange([_QUESTION, turn], row).answer.rpartition(_NAME)
        return before, next((after.removesuffix(stop) for stop in self.stop_tokens if after.endswith(stop)), after)

    def changes_prompt(self, kwargs: Row) -> bool:
        """Return whether these template arguments give another prompt than the template's defaults."""
        try:
            return self.prompt([_QUESTION], {"chat_template_kwargs": kwargs}) != self.prompt([_QUESTION], {})
        except UnusableRecord:
            return False

    def prefills_answer_prefix(self, kwargs: Row) -> bool:
        """Return whether these template arguments end the prompt with what is otherwise trained before an answer."""
        before = self.around_answer({})[0]
        changed = self.prompt([_QUESTION], {"chat_template_kwargs": kwargs})
        return bool(before) and changed == self.prompt([_QUESTION], {}) + before

    @cached_property
    def has_tools(self) -> bool:
        """Whether the template writes both the list of tools and a call."""
        listed = _try_render(self, [_QUESTION], {"tools": [probe_tool(MARK)]}) or ""
        called = _try_render(self, [_QUESTION, _CALLING], {"tools": [probe_tool("other")]}) or ""
        return MARK in listed and MARK in called

    def call_format(self, row: Row) -> CallFormat | None:
        """Return how a call is trained, or None unless it is a JSON object with its name and arguments."""
        arguments = json.dumps({"a": 1})
        opening, after = self.around_answer(row, calls=1) if self.has_tools else ("", "")
        middle, found, closing = after.partition(arguments)
        if not found or not find_calls(opening + MARK + after)[0] or str(_CALL["id"]) in opening + after:
            return None
        try:
            between = self.around_answer(row, calls=2)[0].partition(arguments)[2]
        except UnusableRecord:
            between = ""
        return CallFormat(opening, middle, closing, between or None)

    @cached_property
    def stop_tokens(self) -> list[str]:
        """Return the token that ends an answer, and the one that ends a tool call if that is another."""
        stop, asked = self._ending[2], [_QUESTION, _CALLING]
        conversations = (asked, [_QUESTION, _CALLING | {"tool_calls": [_CALL, _CALL]}], [*asked, _RESULT])
        one, two, answered = (self._probe(turns, self.layout).partition(MARK)[2].rstrip() for turns in conversations)
        if not one or stop in one:
            return [stop]
        # A token that closes each of several calls cannot end the turn, so take the one that opens the result.
        last = self._added.findall(one)[-1:]
        if last and one.endswith(last[0]) and two.count(last[0]) == 1:
            return [stop, *last]
        following = self._added.match(answered.removeprefix(one))
        return [stop, following[0]] if following else [stop]

    def _render(self, messages: list[Message], row: Row, add_generation_prompt: bool, layout: MessageLayout) -> str:
        name = self.tokenizer.name_or_path
        if not self.tokenizer.chat_template:
            raise SproutError(
                f"{name} has no chat template; use its instruct version, or teach it one with "
                "`sprout sft --chat_template_path MODEL_OR_FILE`, and if need be --eos_token"
            )
        options = {key: row[key] for key in ("tools", "documents") if row.get(key)}
        options |= row.get("chat_template_kwargs") or {}
        reserved = _RESERVED.intersection(options)
        if reserved:
            raise UnusableRecord(f"chat_template_kwargs cannot set {min(reserved)}")
        try:
            text = self.tokenizer.apply_chat_template(
                list(map(layout.convert, messages)),
                chat_template=with_fixed_date(self.tokenizer.get_chat_template(tools=options.get("tools")), self.date),
                add_generation_prompt=add_generation_prompt,
                tokenize=False,
                **options,
            )
        except Exception as error:  # a template is a program, and can fail in any way
            uses_tools = any("tool_calls" in turn or turn["role"] == "tool" for turn in messages)
            cause = f"the chat template of {name} refuses {'its tool calls' if uses_tools else 'it'}"
            raise UnusableRecord(f"{cause}: {first_line(error)}", "tool_calls" if uses_tools else "template") from error
        return str(text)

    @cached_property
    def layout(self) -> MessageLayout:
        def shows(turn: Message, layout: MessageLayout) -> bool:
            return MARK in self._probe([_QUESTION, turn], layout)

        parts = not shows(_ANSWER, MessageLayout()) and shows(_ANSWER, MessageLayout(parts=True))
        with_dict, with_text = MessageLayout(parts), MessageLayout(parts, text_arguments=True)
        return with_text if not shows(_CALLING, with_dict) and shows(_CALLING, with_text) else with_dict

    def _probe(self, messages: list[Message], layout: MessageLayout) -> str:
        """Render `messages`, or return an empty string if the template refuses them."""
        try:
            return self._render(messages, {}, False, layout)
        except UnusableRecord:
            return ""

    def _answer_alone(self, messages: list[Message], row: Row, prompt: str) -> str:
        """Render the last answer where the whole conversation does not simply continue `prompt`."""
        earlier, content = messages[:-1], messages[-1]["content"]
        turn, thought = {key: value for key, value in messages[-1].items() if key not in REASONING}, ""
        if _opens_thought(prompt):  # the answer must close the <think> block, or all of it would count as reasoning
            written = _THOUGHT.match(content)
            thought = written[1] if written else f"{reasoning_of(messages[-1]).strip()}\n</think>\n\n"
            content = content[written.end() :] if written else content
        before, mark, _ = self.render([*earlier, _ANSWER], row).partition(MARK)
        if not mark:
            raise UnusableRecord(
                f"the chat template of {self.tokenizer.name_or_path} leaves the answer out", "template"
            )
        whole = self.render([*earlier, turn | {"content": MARK if content else ""}], row)
        shared = whole[: sum(takewhile(bool, map(str.__eq__, before, whole)))]  # their common prefix
        if shared != before:
            shared = re.sub(r"[<\[][^<>\[\]\s]*$", "", shared)  # do not cut in the middle of a tag
        return thought + whole[len(shared) :].replace(MARK, content)

    def _end_at_stop(self, answer: str, calls: bool) -> str:
        """Make `answer` end with its stop token, by cutting off what follows that token or by appending it."""
        written, kept, stop = self._ending
        if written and answer.endswith(written):
            return answer.removesuffix(written) + kept
        ends = [answer.index(token) + len(token) for token in self.stop_tokens if token in answer]
        return answer[: min(ends)] if ends else answer + (self.stop_tokens[-1] if calls else stop)

    @cached_property
    def _ending(self) -> tuple[str, str, str]:
        """Return what the template writes after a last answer, the trained part of that, and the stop token."""
        eos, last = str(self.tokenizer.eos_token), self.render([_QUESTION, _ANSWER], {}).partition(MARK)[2]
        between = self._probe([_QUESTION, _ANSWER, _QUESTION], self.layout).partition(MARK)[2] or last
        between = between.partition(_QUESTION["content"])[0]
        # Some templates have no end-of-turn token, and their models stop at the token that opens the next turn.
        text = last if self._added.search(last) or not self._added.match(between) else between
        first = self._added.search(text)
        if not first:
            return last, eos, eos
        run = list(takewhile(self._added.fullmatch, filter(None, self._added.split(text[first.start() :]))))
        # If an end-of-text token follows the end-of-turn token, keep only the one that also stands between turns.
        run = [token for token in run if token in between] or run
        stop = eos if eos in run else run[-1] if last.rstrip().endswith("".join(run)) else run[0]
        return last, text[: text.index(stop) + len(stop)], stop

    @cached_property
    def _added(self) -> re.Pattern[str]:
        """Return a pattern that matches any of the tokenizer's added tokens."""
        return any_of(filter(str.strip, self.tokenizer.get_added_vocab()))


def any_of(tokens: Iterable[str]) -> re.Pattern[str]:
    """Return a pattern that matches the longest of `tokens` at a place. Its `split` keeps them."""
    return re.compile(f"({'|'.join(map(re.escape, sorted(tokens, key=len, reverse=True))) or '(?!)'})")


def probe_tool(name: str) -> Row:
    parameters = {"type": "object", "properties": {"a": {"type": "integer", "description": "A number."}}}
    return {"type": "function", "function": {"name": name, "description": "A tool.", "parameters": parameters}}


def reasoning_of(turn: Message) -> str:
    return next((turn[key] for key in REASONING if turn.get(key)), "")


def missing_lines(content: str, text: str) -> list[str]:
    """Return the lines of `content` that the rendered `text` lacks, ignoring <think> tags."""
    if content.strip() in text:
        return []
    lines = (line.strip() for line in re.split(r"</?think>|\n", content))
    return [line for line in lines if line not in text]


def _opens_thought(prompt: str) -> bool:
    return prompt.rstrip().endswith("<think>")


@lru_cache(maxsize=16)
def with_fixed_date(template: str, date: datetime) -> str:
    """Write `date` into the template in place of its `strftime_now` calls, whose clock no caller can replace."""
    return re.sub(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""", lambda call: json.dumps(date.strftime(call[2])), template)


def _only_rearranged(content: str, answer: str) -> bool:
    """Return whether the template kept every line of an answer with a <think> block, and changed only its layout."""
    return "</think>" in content and "</think>" in answer and not missing_lines(content, answer)


def omissions(chat: ChatFormat, messages: list[Message], row: Row, text: str) -> Iterator[Note]:
    """Yield a note for each thing that the rendered `text` leaves out of the conversation.

    Raise `UnusableRecord` if that is a tool call or its result, since the row makes no sense without them.
    """
    for turn in messages:
        content = turn["content"]
        if content.strip() not in text and json.dumps(content, ensure_ascii=False)[1:-1] not in text:
            removed = missing_lines(content, text)
            if removed and turn["role"] == "tool":
                _require_shown(chat, messages, row, turn, {"content": ""}, "a tool's result")
            elif removed:
                yield Note(f"the chat template removes text of the {turn['role']}", _shortened(" ".join(removed)))
        if len(turn) == 2:  # it has only a role and a content
            continue
        calls = turn.get("tool_calls")
        if calls:
            renamed = [call | {"function": call["function"] | {"name": "_"}} for call in calls]
            _require_shown(chat, messages, row, turn, {"tool_calls": renamed}, "tool calls")
        removed = missing_lines(reasoning_of(turn), text)
        if removed:
            whose = "the last answer" if turn is messages[-1] else "an earlier answer"
            yield Note(f"the chat template leaves out the reasoning of {whose}", _shortened(" ".join(removed)))
        if turn["role"] != "tool" and turn.get("name", "") not in text:
            yield Note("the chat template has no use for a message's name", _shortened(turn["name"]))
    for name, other in (("tools", [probe_tool(MARK)]), ("documents", None)):
        if row.get(name) and _try_render(chat, messages, row | {name: other}) == _try_render(chat, messages, row):
            yield Note(f"the chat template has no use for {name}")
    for name in row.get("chat_template_kwargs") or ():
        if not re.search(rf"\b{re.escape(name)}\b", str(chat.tokenizer.chat_template)):
            yield Note(f"the chat template has no use for {name!r} in chat_template_kwargs")


def _require_shown(chat: ChatFormat, messages: list[Message], row: Row, turn: Message, change: Row, what: str) -> None:
    """Refuse the row if making `change` to `turn` does not alter what the template renders."""
    changed = [other | change if other is turn else other for other in messages]
    if _try_render(chat, changed, row) == _try_render(chat, messages, row):
        raise UnusableRecord(f"the chat template of {chat.tokenizer.name_or_path} leaves out {what}", "tool_calls")


def _try_render(chat: ChatFormat, messages: list[Message], row: Row) -> str | None:
    try:
        return chat.render(messages, row)
    except UnusableRecord:
        return None


def _shortened(text: str) -> str:
    return repr(text if len(text) <= _QUOTED_LENGTH else text[:_QUOTED_LENGTH] + "...")


def calls_of(turn: Message) -> list[Row]:
    return [{key: call["function"][key] for key in ("name", "arguments")} for call in turn.get("tool_calls") or ()]


def find_calls(text: str) -> tuple[list[Row], str]:
    """Return the calls that `text` has as JSON objects, each with its `name` and `arguments`, and the other text."""
    calls, rest, end = [], "", 0
    for opening in re.finditer(r'\{\s*"(name|arguments|parameters)"', text):
        with suppress(ValueError, KeyError, RecursionError):
            value, stop = json.JSONDecoder().raw_decode(text, opening.start())
            call = {"name": value["name"], "arguments": value["arguments" if "arguments" in value else "parameters"]}
            if opening.start() >= end and isinstance(call["name"], str) and isinstance(call["arguments"], dict):
                calls.append(call)
                rest, end = rest + text[end : opening.start()], stop
    return calls, rest + text[end:]
