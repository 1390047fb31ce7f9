"""Ollama's Modelfile. Its template is in Go's language, so it is rebuilt from what the model's own one writes."""

import hashlib
import logging
import re
from pathlib import Path

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from sprout_hf.data.chat import ChatFormat
from sprout_hf.data.messages import message
from sprout_hf.data.records import Unusable
from sprout_hf.loading.models import context_of, encoder_of, stop_tokens
from sprout_hf.storage import write_text

logger = logging.getLogger(__name__)

_MARK = "Zq7{}7qZ"
_DEFAULT_CONTEXT = 4096  # Ollama's
_SEAL = "# Written by sprout-hf; {}\n"


def modelfile(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, weights: str, greedy: bool) -> str:
    template = "{{ .Prompt }}"
    if tokenizer.chat_template:
        added = tokenizer.bos_token if encoder_of(model, tokenizer).bos is not None else ""  # Ollama adds it too
        template = _go_template(ChatFormat(tokenizer), str(added))
    stops = tokenizer.convert_ids_to_tokens(stop_tokens(model, tokenizer))
    parameters = [*(("stop", f'"{stop}"') for stop in stops), ("repeat_penalty", 1), *[("temperature", 0)] * greedy]
    if (context := context_of(model.config)) < _DEFAULT_CONTEXT:
        parameters.append(("num_ctx", context))
    lines = [f"FROM ./{weights}", f'TEMPLATE """{template}"""', *(f"PARAMETER {k} {v}" for k, v in parameters)]
    return _sealed("\n".join(lines) + "\n")


def write_modelfile(path: Path, text: str) -> bool:
    """Unless the user has one of their own there."""
    if path.exists() and (old := path.read_text("utf-8", "replace")) != _sealed(old.partition("\n")[2]):
        logger.warning("Note: %s is left as it is, since it is not the one that was exported.", path)
        return False
    write_text(path, text)
    return True


def _sealed(text: str) -> str:
    return _SEAL.format(hashlib.sha256(text.encode()).hexdigest()[:12]) + text


def _go_template(chat: ChatFormat, added: str) -> str:
    def between(*roles: str) -> list[str]:
        """What the template writes around these turns of a prompt. Nothing, if it does not keep their order."""
        marks = [_MARK.format(number) for number in range(len(roles))]
        try:
            text = chat.prompt(list(map(message, roles, marks)), {}).removeprefix(added)
        except Unusable:
            return []
        found = re.fullmatch("(.*)".join(["", *marks, ""]), text, re.S)
        return list(found.groups()) if found else []

    (start, to_answer), turns = between("user") or ("", ""), between("user", "assistant", "user")
    with_system = between("system", "user")
    opening, after_user, after_answer = _literal(start), *map(_literal, turns[1:3] or (to_answer, ""))
    if with_system:
        before, after = map(_literal, with_system[:2])
        opening = f"{{{{ if .System }}}}{before}{{{{ .System }}}}{after}{{{{ else }}}}{opening}{{{{ end }}}}"
    long = between(*["system"] * bool(with_system), "user", "assistant", "user", "assistant", "user")
    if not (with_system and turns and long == [*with_system[:2], *turns[1:3] * 2, to_answer]):
        logger.warning(
            "Note: Ollama's template is exact for one message, but not for a system message or several turns."
        )
    user = "{{ .Content }}{{ if $last }}" + _literal(to_answer) + "{{ else }}" + after_user + "{{ end }}"
    answer = "{{ .Content }}{{ if not $last }}" + after_answer + "{{ end }}"
    turn = '{{ if eq .Role "user" }}' + user + '{{ else if eq .Role "assistant" }}' + answer + "{{ end }}"
    loop = "{{ range $i, $_ := .Messages }}{{ $last := eq (len (slice $.Messages $i)) 1 }}"
    return opening + loop + turn + "{{ end }}"


def _literal(text: str) -> str:
    """Braces would open an action, and quotes could end the Modelfile's value."""
    if not re.search(r'\{\{|\{$|""|^"|\r', text):
        return text
    return "{{ " + '"' + "".join(f"\\x{ord(c):02x}" if c in '"\\' or c < " " else c for c in text) + '" }}'
