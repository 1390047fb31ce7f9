"""Add to a chat template: a task's system prompt and tools as its defaults, and tools where it has none.

Each addition is a block at the start that only sets variables, so the model's own template runs unchanged after it.
The blocks keep to the part of Jinja that llama.cpp also reads.
"""

import json
import re

from transformers import PreTrainedTokenizerBase

from sprout_hf.storage import Json
from sprout_hf.tasks.definition.task import Task
from sprout_hf.tasks.definition.tools import as_ollama_keeps
from sprout_hf.tokenization.chat import ChatFormat
from sprout_hf.tokenization.rows import message

NO_THINKING: Json = {"enable_thinking": False}

_START, _END = "{#- The defaults of this model's task. #}\n", "{#- The end of the defaults. #}\n"
_DEFAULTS = re.compile(f"^{re.escape(_START)}.*?{re.escape(_END)}", re.S)
_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "'": "\\'", "\n": "\\n", "\r": "\\r", "\t": "\\t"})

_HERMES = r"""{#- Tools, calls and their results are written into ordinary messages, in the Hermes form. #}
{%- set hermes = namespace(messages=[], text='', results='') %}
{%- if tools %}
    {%- if messages[0]['role'] == 'system' %}
        {%- set hermes.text = messages[0]['content'] + '\n\n' %}
        {%- set messages = messages[1:] %}
    {%- endif %}
    {%- set hermes.text = hermes.text + 'You can call these functions:\n<tools>' %}
    {%- for tool in tools %}
        {%- set hermes.text = hermes.text + '\n' + (tool | tojson) %}
    {%- endfor %}
    {%- set hermes.text = hermes.text + '\n</tools>\nWrite each call like this:\n<tool_call>\n' %}
    {%- set hermes.text = hermes.text + '{"name": NAME, "arguments": OBJECT}\n</tool_call>' %}
    {%- set hermes.messages = [{'role': 'system', 'content': hermes.text}] %}
{%- endif %}
{%- for turn in messages %}
    {%- if turn['role'] == 'tool' %}
        {%- set hermes.results = hermes.results + '\n<tool_response>\n' + turn['content'] + '\n</tool_response>' %}
        {%- if loop.last or messages[loop.index0 + 1]['role'] != 'tool' %}
            {%- set hermes.messages = hermes.messages + [{'role': 'user', 'content': hermes.results | trim}] %}
            {%- set hermes.results = '' %}
        {%- endif %}
    {%- elif turn['tool_calls'] %}
        {%- set hermes.text = turn['content'] or '' %}
        {%- for call in turn['tool_calls'] %}
            {%- set hermes.text = hermes.text + '\n<tool_call>\n{"name": "' + call['function']['name'] %}
            {%- set hermes.text = hermes.text + '", "arguments": ' + (call['function']['arguments'] | tojson) %}
            {%- set hermes.text = hermes.text + '}\n</tool_call>' %}
        {%- endfor %}
        {%- set hermes.messages = hermes.messages + [{'role': 'assistant', 'content': hermes.text | trim}] %}
    {%- else %}
        {%- set hermes.messages = hermes.messages + [turn] %}
    {%- endif %}
{%- endfor %}
{%- set messages = hermes.messages %}
{%- set tools = none %}
"""


def add_tools(tokenizer: PreTrainedTokenizerBase) -> None:
    """Give the chat template tools in the Hermes form, which llama.cpp, vLLM and Ollama parse, if it has none."""
    chat = ChatFormat(tokenizer)
    if tokenizer.chat_template and not chat.has_tools and not chat.layout.parts:  # the block writes only plain text
        template = tokenizer.get_chat_template()
        plain = without_defaults(template)
        tokenizer.chat_template = template.removesuffix(plain) + _HERMES + plain


def has_added_tools(tokenizer: PreTrainedTokenizerBase) -> bool:
    return _HERMES in str(tokenizer.chat_template)


def has_defaults(tokenizer: PreTrainedTokenizerBase) -> bool:
    return str(tokenizer.chat_template).startswith(_START)


def without_defaults(template: str) -> str:
    return _DEFAULTS.sub("", template)


def with_defaults(tokenizer: PreTrainedTokenizerBase, task: Task) -> str | None:
    """Return the chat template with the defaults of `task` in place of any earlier ones, or None if it has none."""
    lines = [
        _default(f"{name} is not defined", name, _literal(value))
        for name, value in task.chat_template_kwargs.items()
        if name.isidentifier() and name.isascii()  # no template can read a variable of any other name
    ]
    if task.system:
        system = _literal([ChatFormat(tokenizer).layout.convert(message("system", task.system))])
        lines.append(_default("messages[0]['role'] != 'system'", "messages", f"{system} + messages"))
    if task.tools:
        lines.append(_default("tools is not defined or tools is none", "tools", _literal(task.tools)))
    lines += [_default(_is_same_set(tools), "tools", "none") for tools in task.omitted_tools]
    if not lines or not tokenizer.chat_template:
        return None
    return _START + "".join(lines) + _END + without_defaults(tokenizer.get_chat_template(tools=[*task.tools] or None))


def with_thinking_as_trained(tokenizer: PreTrainedTokenizerBase) -> str:
    """Return the chat template, with thinking turned off for good if it is off by default.

    llama.cpp always passes `enable_thinking=true`, so a mere default would never apply.
    """
    template = tokenizer.get_chat_template()
    if ChatFormat(tokenizer).changes_prompt({"enable_thinking": True}):
        return _with_first_default(template, "{%- set enable_thinking = false %}\n")
    return template


def for_llama_cpp(tokenizer: PreTrainedTokenizerBase, task: Task) -> str:
    """Return the chat template for a GGUF file.

    The `{% generation %}` tags, which only Transformers knows, become comments. Ollama may use this template too, and
    drops keys from the tools before it does, so the task's tools are recognised in that form and restored.
    """
    template = with_thinking_as_trained(tokenizer)
    for tools in filter(None, [task.tools, *task.omitted_tools]):
        restoring = _default(_is_same_set(list(map(as_ollama_keeps, tools))), "tools", _literal(tools))
        template = _with_first_default(template, restoring)
    return re.sub(r"{%([-+]?)\s*(?:end)?generation\s*([-+]?)%}", r"{#\1 \2#}", template)


def _with_first_default(template: str, block: str) -> str:
    """Put `block` among the template's defaults, so that a later run replaces it along with them."""
    if template.startswith(_START):
        return _START + block + template.removeprefix(_START)
    return _START + block + _END + template


def _is_same_set(tools: list[Json]) -> str:
    """Return a condition that holds if a caller has passed these `tools`, in any order."""
    conditions = ["tools", f"tools | length == {len(tools)}"]
    for tool in tools:
        # llama.cpp hands a template exactly these three keys, and can compare two objects only as text.
        function = tool.get("function", {})
        defaults = {"name": "", "description": "", "parameters": {}}
        kept = {key: function.get(key, default) for key, default in defaults.items()}
        conditions.append(f"({_literal(tool)} in tools or ({_literal(kept)} | tojson) in (tools | tojson))")
    return " and ".join(conditions)


def _default(condition: str, name: str, value: str) -> str:
    return f"{{%- if {condition} %}}\n    {{%- set {name} = {value} %}}\n{{%- endif %}}\n"


def _literal(value: object) -> str:
    """Write a JSON value as a Jinja expression."""
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{_literal(key)}: {_literal(item)}" for key, item in value.items()) + " }"
    if isinstance(value, list):
        return f"[{', '.join(map(_literal, value))}]"
    if isinstance(value, str):
        # A string is split inside anything that looks like a tag, since programs search templates for tags.
        pieces = [f'"{piece.translate(_ESCAPES)}"' for piece in re.split(r"(?<=\{)(?=[%#])", value)]
        return pieces[0] if len(pieces) == 1 else f"({' + '.join(pieces)})"
    return "none" if value is None else json.dumps(value)
