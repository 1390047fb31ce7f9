"""Write a Modelfile. Ollama reads no Jinja, so its Go template is rebuilt from what the chat template renders."""

import hashlib
import json
import logging
import re
from collections.abc import Callable
from pathlib import Path

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from sprout_hf.loading.inspection import context_length, stop_tokens
from sprout_hf.loading.models import row_tokenizer_of
from sprout_hf.storage import Json, write_text
from sprout_hf.tasks.definition.task import Task
from sprout_hf.tasks.definition.tools import as_ollama_keeps
from sprout_hf.tokenization.chat import MARK, CallFormat, ChatFormat, probe_tool
from sprout_hf.tokenization.rows import UnusableRecord, message

logger = logging.getLogger(__name__)

_OLLAMA_CONTEXT = 4096  # Ollama's default
_HEADER = "# Written by sprout-hf; {}\n"


def modelfile(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, weights: str, task: Task) -> str:
    """Return the text of the Modelfile for the GGUF file named `weights`."""
    template = "{{ .Prompt }}"
    if tokenizer.chat_template:
        added = tokenizer.bos_token if row_tokenizer_of(model, tokenizer).bos is not None else ""  # Ollama adds it too
        template = _GoTemplate(ChatFormat(tokenizer), str(added), task).write()
    stops = tokenizer.convert_ids_to_tokens(stop_tokens(model, tokenizer))
    parameters: list[tuple[str, object]] = [("stop", f'"{stop}"') for stop in stops]
    if task.has_one_answer:
        # Ollama's OpenAI endpoint uses a temperature of 1 if the request names none, but it leaves top_k alone.
        parameters += [("repeat_penalty", 1), ("temperature", 0), ("top_k", 1)]
    else:
        parameters.append(("repeat_penalty", model.generation_config.repetition_penalty or 1))
    context = context_length(model.config)
    if context < _OLLAMA_CONTEXT:
        parameters.append(("num_ctx", context))
    lines = [f"FROM ./{weights}", f'TEMPLATE """{template}"""', *(f"PARAMETER {k} {v}" for k, v in parameters)]
    return _with_checksum("\n".join(lines) + "\n")


def write_modelfile(path: Path, text: str) -> bool:
    """Write the Modelfile, unless the user wrote or edited the one at `path`. Return whether it was written."""
    if path.exists() and not _is_unedited(path):
        logger.warning("Note: %s is left as it is, since it is not the one that was exported.", path)
        return False
    write_text(path, text)
    return True


def _is_unedited(path: Path) -> bool:
    text = path.read_text("utf-8", "replace")
    return text == _with_checksum(text.partition("\n")[2])


def _with_checksum(text: str) -> str:
    return _HEADER.format(hashlib.sha256(text.encode()).hexdigest()[:12]) + text


class _GoTemplate:
    """Translates `chat`, without the prefix `added` that Ollama adds itself, for a model that was trained on `task`."""

    def __init__(self, chat: ChatFormat, added: str, task: Task) -> None:
        self.chat, self.added, self.task, self.calls = chat, added, task, chat.call_format({})

    def write(self) -> str:
        start, to_answer = self._gaps("user") or ("", "")
        turns, with_system = self._gaps("user", "assistant", "user"), self._gaps("system", "user")
        system = ["system"] if with_system else []
        long = self._gaps(*system, "user", "assistant", "user", "assistant", "user")
        if not (with_system and turns and long == [*with_system[:2], *turns[1:3] * 2, to_answer]):
            logger.warning(
                "Note: Ollama's template is exact for one message, but not for a system message or several turns."
            )
        # Each key is the role of a message and that of the next one, or `end`. Its value is the text between them.
        gaps = dict(zip(("user assistant", "assistant user"), turns[1:3] or (to_answer, ""), strict=True))
        gaps["user end"], opening, calls = to_answer, _opening([start], with_system[:2]), ""
        results = self._gaps("user", "call", "tool", "tool", "assistant", "user") if self.calls else []
        if self.calls and results:
            gaps["assistant tool"] = results[2].partition(self.calls.middle + "{}" + self.calls.closing)[2]
            gaps |= {"tool tool": results[3], "tool assistant": results[4]}
            gaps["tool end"], calls = self._gaps("user", "call", "tool")[-1], _calls(self.calls)
            opening = self._with_tools(opening)
        gap = "".join(f'{{{{ if eq $roles "{roles}" }}}}{_literal(text)}{{{{ end }}}}' for roles, text in gaps.items())
        return (
            opening + '{{ $last := "" }}{{ range .Messages }}{{ if ne .Role "system" }}'
            + '{{ $roles := printf "%s %s" $last .Role }}' + gap + "{{ .Content }}" + calls
            + '{{ $last = .Role }}{{ end }}{{ end }}{{ $roles := printf "%s end" $last }}' + gap
        )  # fmt: skip

    def _gaps(self, *roles: str, tools: list[Json] | None = None) -> list[str]:
        """Return the text that the template writes around messages of these roles, or [] if it refuses or drops any."""
        call = {"type": "function", "function": {"name": MARK, "arguments": {}}}
        calling = message("assistant", "") | {"tool_calls": [call]}
        messages = [calling if role == "call" else message(role, MARK) for role in roles]
        try:
            gaps = self.chat.prompt(messages, {"tools": tools}).removeprefix(self.added).split(MARK)
        except UnusableRecord:
            return []
        return gaps if len(gaps) == len(roles) + 1 else []

    def _with_tools(self, opening: str) -> str:
        """Return an opening that lists a caller's tools, if the template has them as JSON before the first message."""
        probes = [probe_tool("one"), probe_tool("two")]
        alone, with_system = self._gaps("user", tools=probes)[:1], self._gaps("system", "user", tools=probes)[:2]
        for indent in (None, 2, 4):
            pattern = "(.*?)".join(re.escape(json.dumps(probe, indent=indent)) for probe in probes)
            listed = re.search(pattern, "".join(alone), re.S)
            if listed:
                break
        else:
            return opening
        # Ollama would write JSON without spaces, so a tool of training is recognised and written as it was trained.
        loop = "{{ range $i, $tool := .Tools }}{{ if $i }}" + _literal(listed[1]) + "{{ end }}{{ "
        for tool in self.task.tools:
            trained = _literal(json.dumps(tool, ensure_ascii=False, indent=indent))
            loop += "if eq (json $tool) " + _quoted(_as_ollama_writes(tool)) + " }}" + trained + "{{ else "
        loop += "if true }}{{ json $tool }}{{ end }}{{ end }}"
        listing = _opening(alone, with_system, lambda text: loop.join(map(_literal, text.split(listed[0]))))
        decision = "{{ $listed := .Tools }}" + "".join(map(_unlisting, self.task.omitted_tools))
        return decision + "{{ if $listed }}" + listing + "{{ else }}" + opening + "{{ end }}"


def _unlisting(tools: list[Json]) -> str:
    """Return actions that clear `$listed` if a caller has passed these `tools`, in any order."""
    known = " ".join(_quoted(_as_ollama_writes(tool)) for tool in tools)
    return (
        "{{ $same := eq (len .Tools) " + str(len(tools)) + " }}"
        + "{{ range $tool := .Tools }}{{ if not (eq (json $tool) " + known + ") }}{{ $same = false }}{{ end }}{{ end }}"
        + "{{ if $same }}{{ $listed = false }}{{ end }}"
    )  # fmt: skip


def _quoted(text: str) -> str:
    return '"' + "".join(f"\\x{ord(c):02x}" if c in '"\\' or c < " " else c for c in text) + '"'


def _literal(text: str) -> str:
    """Escape `text` if its braces would open a Go template action, or its quotes could end the Modelfile's value."""
    return "{{ " + _quoted(text) + " }}" if re.search(r'\{\{|\{$|""|^"|\r', text) else text


def _opening(alone: list[str], with_system: list[str], write: Callable[[str], str] = _literal) -> str:
    """Return what stands before the first user message, from the gaps without and with a system message."""
    plain, system = "".join(map(write, alone)), "{{ .System }}".join(map(write, with_system))
    return "{{ if .System }}" + system + "{{ else }}" + plain + "{{ end }}" if with_system else plain


def _calls(form: CallFormat) -> str:
    """Return an answer's calls. Ollama takes their first text for the tag that opens a call in a new answer."""
    start = "{{ if .ToolCalls }}{{ range $i, $call := .ToolCalls }}{{ if not $i }}" + _literal(form.opening)
    call = "{{ $call.Function.Name }}" + _literal(form.middle) + "{{ json $call.Function.Arguments }}"
    between = "{{ else }}" + _literal(form.separator or form.closing + form.opening) + "{{ end }}"
    return start + between + call + "{{ end }}" + _literal(form.closing) + "{{ end }}"


def _as_ollama_writes(tool: Json) -> str:
    text = json.dumps(as_ollama_keeps(tool), ensure_ascii=False, separators=(",", ":"))
    return re.sub("[<>&]", lambda match: f"\\u{ord(match[0]):04x}", text)
