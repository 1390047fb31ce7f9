"""Unwrap records as other tools export them: API replies, SQuAD's and xLAM's answers, and `sprout predict`'s rows."""

import re
from collections.abc import Container
from contextlib import suppress

from sprout_hf.data.formats import ANSWERS, CONVERSATIONS, PROMPTS
from sprout_hf.data.records import as_flag, as_text, normalise_key, parse_cell
from sprout_hf.tokenization.rows import Message, Row, UnusableRecord

# This matches a cell that a spreadsheet would run as a formula. A signed number is not one.
FORMULA = re.compile(r"(?![+-]?\d*\.?\d+([eE][+-]?\d+)?\Z)(\s*[=+\-@＝＋－＠]|[\t\r])")

_ADDED_BY_PREDICT = re.compile(r"prediction\..*|prediction_(cut_off|input_cut|invalid|refusal)|probability|correction")


def with_correction(row: Row, named: Container[str] = ()) -> Row:
    """Reduce the columns that `sprout predict` adds, but for the `named` ones, to the answer that should be trained.

    That is the `correction` if it is filled, and else the `prediction`. A doubtful one becomes an `UnusableRecord`.
    """
    if "prediction" not in row:
        return row
    text, correction = unguarded(row["prediction"]), unguarded(row.get("correction"))
    answer: object = correction if correction.strip() else text
    if not correction.strip() and as_flag(row.get("prediction_cut_off")):
        answer = UnusableRecord("its prediction was cut off; complete it in a column `correction`")
    elif not correction.strip() and not text.strip() and as_text(row.get("prediction_invalid")):
        answer = UnusableRecord("its prediction did not fit the labels or the schema")
    elif not correction.strip() and (edited := _edited_fields(row, text)):
        answer = UnusableRecord(f"{edited[0]} differs from its prediction; put the right JSON in `correction`")
    kept = {key: cell for key, cell in row.items() if key in named or not _ADDED_BY_PREDICT.fullmatch(key)}
    return kept | {"prediction": answer}


def _edited_fields(row: Row, prediction: str) -> list[str]:
    """Return the columns `prediction.FIELD` that no longer say what `prediction` does."""
    match _parsed(prediction):
        case dict(fields) | [dict(fields)]:
            columns = {f"prediction.{normalise_key(key)}": value for key, value in fields.items()}
            return [name for name, value in columns.items() if name in row and _as_saved(row[name]) != _as_saved(value)]
    return []


def _as_saved(cell: object) -> object:
    """Return a cell in a form that a spreadsheet leaves alone, though it turns 1.50 into 1.5 and true into TRUE."""
    with suppress(ValueError):
        return repr(float(unguarded(cell)))
    return text.lower() if (text := unguarded(cell)).lower() in ("true", "false") else text


def unguarded(cell: object) -> str:
    text = as_text(cell)
    return text[1:] if text.startswith("'") and FORMULA.match(text[1:]) else text


def unwrap(row: Row) -> Row:
    """Return the row with its answers and tool calls where the dataset formats look for them."""
    row = dict(row)
    if row.keys().isdisjoint(ANSWERS) and not row.keys().isdisjoint(PROMPTS):
        answer = _first_answer(row)
        if answer is not None:
            row["answer"] = answer
            del row["answers"]
        elif "prediction" in row:
            row["answer"] = row.pop("prediction")
    for key in row.keys() & {*ANSWERS, "chosen", "rejected"}:
        if isinstance(row[key], dict) or (isinstance(row[key], str) and '"chat.completion"' in row[key]):
            match _parsed(row[key]):
                case {"choices": [{"message": {"role": "assistant"} as reply}, *_]}:
                    row[key] = reply
    for key in row.keys() & set(CONVERSATIONS):
        if isinstance(row[key], list):
            row[key] = [part for turn in row[key] for part in _without_tool_parts(turn)]
    return row


def _first_answer(row: Row) -> object:
    """Return the answer in an `answers` column: SQuAD's first text, or xLAM's calls."""
    match _parsed(row.get("answers")):
        case {"text": [text, *_]} | [{"text": text}, *_]:
            return text
        case {"text": []}:
            return ""
        case [{"name": _, "arguments": _}, *_]:
            return row["answers"]
    return None


def _parsed(cell: object) -> object:
    with suppress(UnusableRecord):
        return parse_cell(cell, "") if isinstance(cell, str) else cell
    return None


def _without_tool_parts(turn: Message) -> list[Message]:
    """Turn the `tool_use` parts of Anthropic's messages into calls, and their `tool_result` parts into messages."""
    if not isinstance(turn, dict) or not isinstance(turn.get("content"), list):
        return [turn]
    calls, results, others = [], [], []
    for part in turn["content"]:
        match part:
            case {"type": "tool_use", "name": name}:
                calls.append({"id": part.get("id"), "name": name, "arguments": part.get("input")})
            case {"type": "tool_result"}:
                content = part.get("content")
                if isinstance(content, list):
                    content = "".join(
                        as_text(item.get("text", item) if isinstance(item, dict) else item) for item in content
                    )
                results.append({"role": "tool", "tool_call_id": part.get("tool_use_id"), "content": content})
            case _:
                others.append(part)
    rest = turn | {"content": others or ""} | ({"tool_calls": calls} if calls else {})
    return [*results, rest] if others or calls or not results else results
