"""What a chat template makes of a conversation: its prompt, its trained answers, and what it leaves out."""

import inspect
import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property, lru_cache
from itertools import accumulate, pairwise, takewhile

from transformers import PreTrainedTokenizerBase

from sprout_hf.data.formats import REASONING, message
from sprout_hf.data.records import Message, Note, Row, Unusable
from sprout_hf.errors import SproutError, first_line

MAX_ANSWERS = 256  # in one conversation, where each must be rendered after all that came before it
_FEW_ANSWERS = 16
_MARK = "Zq7mark7qZ"  # stands in for a text, to see where the template puts it
_QUESTION, _ANSWER = message("user", "Zq7ask7qZ"), message("assistant", _MARK)
_CALL = {"id": "a1b2c3d4e", "type": "function", "function": {"name": _MARK, "arguments": {"a": 1}}}
_CALLING, _RESULT = (
    message("assistant", "") | {"tool_calls": [_CALL]},
    message("tool", "1") | {"tool_call_id": _CALL["id"]},
)
_THOUGHT = re.compile(r"\s*+(?:<think>\s*+)?(.*?</think>\s*)", re.S)
_OWN_ARGUMENTS = set(inspect.signature(PreTrainedTokenizerBase.apply_chat_template).parameters) - {"tools", "documents"}


@dataclass(frozen=True)
class _Form:
    """How a template wants its messages."""

    parts: bool = False  # content as a list of parts, as vision models have it
    text_arguments: bool = False  # a tool call's arguments as JSON text

    def of(self, turn: Message) -> Message:
        if self.text_arguments and "tool_calls" in turn:
            calls = [(call, call["function"]) for call in turn["tool_calls"]]
            dumped = [
                (call, own | {"arguments": json.dumps(own["arguments"], ensure_ascii=False)}) for call, own in calls
            ]
            turn = turn | {"tool_calls": [call | {"function": own} for call, own in dumped]}
        return turn | {"content": [{"type": "text", "text": turn["content"]}]} if self.parts else turn


@dataclass(frozen=True)
class Exchange:
    prompt: str
    answer: str  # it ends with a stop token

    @property
    def text(self) -> str:
        return self.prompt + self.answer


class ChatFormat:
    """`row` arguments supply a conversation's `tools`, `documents` and `chat_template_kwargs`."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, date: datetime | None = None) -> None:
        """`date` is today for a template that prints it."""
        self.tokenizer, self.date = tokenizer, date or datetime.now()

    def prompt(self, messages: list[Message], row: Row) -> str:
        return self.render(messages, row, add_generation_prompt=True)

    def render(self, messages: list[Message], row: Row, add_generation_prompt: bool = False) -> str:
        return self._render(messages, row, add_generation_prompt, self._form)

    def exchange(self, messages: list[Message], row: Row) -> Exchange:
        """The last answer as it was written, in the template's dress, and the prompt for it."""
        earlier, turn = messages[:-1], messages[-1]
        prompt, whole = self.prompt(earlier, row), self.render(messages, row)
        if whole.startswith(prompt) and not (_opens_thought(prompt) and _THOUGHT.match(turn["content"])):
            answer = whole[len(prompt) :]
            if turn["content"] not in answer and not _only_rearranged(turn["content"], answer):
                marked = self.render([*earlier, turn | {"content": _MARK}], row)
                answer = marked[len(prompt) :] if marked.startswith(prompt) else self._apart(messages, row, prompt)
        else:
            answer = self._apart(messages, row, prompt)
        return Exchange(prompt, self._ended(answer.replace(_MARK, turn["content"]), "tool_calls" in turn))

    def exchanges(self, messages: list[Message], ends: list[int], row: Row) -> Iterable[Exchange]:
        """One for each answer that stands just before one of `ends`."""
        if len(ends) > _FEW_ANSWERS and (pieced := self._pieced(messages, ends, row)):
            return pieced
        if len(ends) > MAX_ANSWERS:
            cause = f"{len(ends):,} answers, over the limit of {MAX_ANSWERS} for a template that rewrites earlier turns"
            raise Unusable(cause, "over_context")
        return (self.exchange(messages[:end], row) for end in ends)

    def _pieced(self, messages: list[Message], ends: list[int], row: Row) -> Iterator[Exchange] | None:
        """Each exchange is rendered after the first alone. That holds if the pieces add up to the whole."""
        first, pieces = self.exchange(head := messages[: ends[0]], row), []
        for start, end in pairwise(ends):
            own = self.exchange(head + messages[start:end], row)
            if not own.prompt.startswith(first.text):
                return None
            pieces.append(Exchange(own.prompt.removeprefix(first.text), own.answer))
        if "".join(own.text for own in (first, *pieces)) != self.exchange(messages[: ends[-1]], row).text:
            return None
        return accumulate(pieces, lambda last, own: Exchange(last.text + own.prompt, own.answer), initial=first)

    def with_reasoning(self, prompt: str | list[Message], row: Row, ids: list[int]) -> str:
        """Decode an answer with its whole <think> block, whose tags may be special tokens or open in the prompt."""
        opened = _opens_thought(prompt if isinstance(prompt, str) else self.prompt(prompt, row))
        return "<think>" * opened + str(self.tokenizer.decode(ids))

    @cached_property
    def stop_tokens(self) -> list[str]:
        """The token that ends an answer, and any other that ends a tool call."""
        stop, asked = self._ending[2], [_QUESTION, _CALLING]
        conversations = (asked, [_QUESTION, _CALLING | {"tool_calls": [_CALL, _CALL]}], [*asked, _RESULT])
        one, two, answered = (self._probe(own, self._form).partition(_MARK)[2].rstrip() for own in conversations)
        if not one or stop in one:
            return [stop]
        # A token that closes each of several calls cannot end the turn. The one that opens the result can.
        if (last := self._added.findall(one)[-1:]) and one.endswith(last[0]) and two.count(last[0]) == 1:
            return [stop, *last]
        following = self._added.match(answered.removeprefix(one))
        return [stop, following[0]] if following else [stop]

    def _render(self, messages: list[Message], row: Row, add_generation_prompt: bool, form: _Form) -> str:
        name = self.tokenizer.name_or_path
        if not self.tokenizer.chat_template:
            raise SproutError(
                f"{name} has no chat template; use its instruct version, or teach it one with "
                "`sprout sft --chat_template_path MODEL_OR_FILE`, and if need be --eos_token"
            )
        options = {key: row[key] for key in ("tools", "documents") if row.get(key)}
        options |= row.get("chat_template_kwargs") or {}
        if reserved := _OWN_ARGUMENTS.intersection(options):
            raise Unusable(f"chat_template_kwargs cannot set {min(reserved)}")
        try:
            text = self.tokenizer.apply_chat_template(
                list(map(form.of, messages)),
                chat_template=dated(self.tokenizer.get_chat_template(tools=options.get("tools")), self.date),
                add_generation_prompt=add_generation_prompt,
                tokenize=False,
                **options,
            )
        except Exception as error:  # a template is a program, and can fail in any way
            uses_tools = any("tool_calls" in turn or turn["role"] == "tool" for turn in messages)
            cause = f"the chat template of {name} refuses {'its tool calls' if uses_tools else 'it'}"
            raise Unusable(f"{cause}: {first_line(error)}", "tool_calls" if uses_tools else "template") from error
        return str(text)

    @cached_property
    def _form(self) -> _Form:
        def shows(turn: Message, form: _Form) -> bool:
            return _MARK in self._probe([_QUESTION, turn], form)

        parts = not shows(_ANSWER, _Form()) and shows(_ANSWER, _Form(parts=True))
        return _Form(parts, not shows(_CALLING, _Form(parts)) and shows(_CALLING, _Form(parts, text_arguments=True)))

    def _probe(self, messages: list[Message], form: _Form) -> str:
        try:
            return self._render(messages, {}, False, form)
        except Unusable:
            return ""

    def _apart(self, messages: list[Message], row: Row, prompt: str) -> str:
        """The last answer, where the template writes what comes before it differently in a prompt."""
        earlier, content = messages[:-1], messages[-1]["content"]
        turn, thought = {key: own for key, own in messages[-1].items() if key not in REASONING}, ""
        if _opens_thought(prompt):  # the model has to close it, or all that it says counts as thought
            written = _THOUGHT.match(content)
            thought = written[1] if written else f"{reasoning_of(messages[-1]).strip()}\n</think>\n\n"
            content = content[written.end() :] if written else content
        before, found, _ = self.render([*earlier, _ANSWER], row).partition(_MARK)
        if not found:
            raise Unusable(f"the chat template of {self.tokenizer.name_or_path} leaves the answer out", "template")
        whole = self.render([*earlier, turn | {"content": _MARK if content else ""}], row)
        shared = whole[: sum(takewhile(bool, map(str.__eq__, before, whole)))]
        if shared != before:
            shared = re.sub(r"[<\[][^<>\[\]\s]*$", "", shared)  # not into the middle of a tag
        return thought + whole[len(shared) :].replace(_MARK, content)

    def _ended(self, answer: str, calls: bool) -> str:
        written, kept, stop = self._ending
        if written and answer.endswith(written):
            return answer.removesuffix(written) + kept
        ends = [answer.index(token) + len(token) for token in self.stop_tokens if token in answer]
        return answer[: min(ends)] if ends else answer + (self.stop_tokens[-1] if calls else stop)

    @cached_property
    def _ending(self) -> tuple[str, str, str]:
        """What the template writes after a last answer, the part of that which is trained, and its stop token."""
        eos, last = str(self.tokenizer.eos_token), self.render([_QUESTION, _ANSWER], {}).partition(_MARK)[2]
        between = self._probe([_QUESTION, _ANSWER, _QUESTION], self._form).partition(_MARK)[2] or last
        between = between.partition(_QUESTION["content"])[0]
        # Some templates end no turn, and their models stop at the token that opens the next.
        text = last if self._added.search(last) or not self._added.match(between) else between
        if not (first := self._added.search(text)):
            return last, eos, eos
        run = list(takewhile(self._added.fullmatch, filter(None, self._added.split(text[first.start() :]))))
        # Where the end of the text follows the end of the turn, the turn's is meant.
        run = [token for token in run if token in between] or run
        stop = eos if eos in run else run[-1] if last.rstrip().endswith("".join(run)) else run[0]
        return last, text[: text.index(stop) + len(stop)], stop

    @cached_property
    def _added(self) -> re.Pattern[str]:
        tokens = sorted(filter(str.strip, self.tokenizer.get_added_vocab()), key=len, reverse=True)
        return re.compile(f"({'|'.join(map(re.escape, tokens)) or '(?!)'})")


def reasoning_of(turn: Message) -> str:
    return next((turn[key] for key in REASONING if turn.get(key)), "")


def missing_lines(content: str, text: str) -> list[str]:
    if content.strip() in text:
        return []
    lines = (line.strip() for line in re.split(r"</?think>|\n", content))
    return [line for line in lines if line not in text]


def _opens_thought(prompt: str) -> bool:
    return prompt.rstrip().endswith("<think>")


@lru_cache(maxsize=16)
def dated(template: str, date: datetime) -> str:
    """Transformers gives a template the clock, and lets no caller replace it."""
    return re.sub(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""", lambda call: json.dumps(date.strftime(call[2])), template)


def _only_rearranged(content: str, answer: str) -> bool:
    return "</think>" in content and "</think>" in answer and not missing_lines(content, answer)


def omissions(chat: ChatFormat, messages: list[Message], row: Row, text: str) -> Iterator[Note]:
    """A row whose tool calls or their results are left out makes no sense, so that is `Unusable`."""
    for turn in messages:
        content = turn["content"]
        if content.strip() not in text and json.dumps(content, ensure_ascii=False)[1:-1] not in text:
            removed = missing_lines(content, text)
            if removed and turn["role"] == "tool":
                _require_use(chat, messages, row, turn, {"content": ""}, "a tool's result")
            elif removed:
                yield Note(f"the chat template removes text of the {turn['role']}", _shortened(" ".join(removed)))
        if len(turn) == 2:
            continue
        if calls := turn.get("tool_calls"):
            renamed = [call | {"function": call["function"] | {"name": "_"}} for call in calls]
            _require_use(chat, messages, row, turn, {"tool_calls": renamed}, "tool calls")
        if removed := missing_lines(reasoning_of(turn), text):
            whose = "the last answer" if turn is messages[-1] else "an earlier answer"
            yield Note(f"the chat template leaves out the reasoning of {whose}", _shortened(" ".join(removed)))
        if turn["role"] != "tool" and turn.get("name", "") not in text:
            yield Note("the chat template has no use for a message's name", _shortened(turn["name"]))
    for name in ("tools", "documents"):
        if row.get(name) and _rendered(chat, messages, row | {name: None}) == _rendered(chat, messages, row):
            yield Note(f"the chat template has no use for {name}")
    for name in row.get("chat_template_kwargs") or ():
        if not re.search(rf"\b{re.escape(name)}\b", str(chat.tokenizer.chat_template)):
            yield Note(f"the chat template has no use for {name!r} in chat_template_kwargs")


def _require_use(chat: ChatFormat, messages: list[Message], row: Row, turn: Message, change: Row, what: str) -> None:
    changed = [own | change if own is turn else own for own in messages]
    if _rendered(chat, changed, row) == _rendered(chat, messages, row):
        raise Unusable(f"the chat template of {chat.tokenizer.name_or_path} leaves out {what}", "tool_calls")


def _rendered(chat: ChatFormat, messages: list[Message], row: Row) -> str | None:
    try:
        return chat.render(messages, row)
    except Unusable:
        return None


def _shortened(text: str, most: int = 120) -> str:
    return repr(text if len(text) <= most else text[:most] + "...")
