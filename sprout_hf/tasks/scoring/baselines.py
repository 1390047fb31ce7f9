"""What the rows would score without a language model: the best that a few seconds of classical learning can do."""

import re
from collections import Counter
from collections.abc import Sequence

from sprout_hf.data.records import as_text
from sprout_hf.storage import Json
from sprout_hf.tasks.definition.answers import AnswerKind, as_calls, reference_of
from sprout_hf.tasks.definition.tags import as_trained
from sprout_hf.tasks.definition.words import find_words
from sprout_hf.tasks.scoring.answers import paired_difference, score_predictions
from sprout_hf.tasks.scoring.classifier import Classifier, text_of
from sprout_hf.tasks.scoring.edits import edits_between, inputs_of, tokens_of
from sprout_hf.tasks.scoring.extraction import predict_objects
from sprout_hf.tasks.scoring.tagger import Span, Text, find_spans
from sprout_hf.tokenization.rows import Row, as_json, each_turn

FITTED_ROWS = 5000  # the most training rows that a baseline is fitted to

_MOST_REPLACEMENTS = 30
_SENTENCE_END = re.compile(r"(?<=[.!?])\s+(?![a-z])|(?<=[。！？])")


def score_baselines(
    rows: Sequence[Row], training: Sequence[Row], kind: AnswerKind, model_scores: Sequence[Json], main_score: str
) -> list[Json]:
    """Return each baseline's `name` and `scores`, best first, and how a model with these scores by row compares.

    That is its `lead` in the main score, and its `unbeaten_keys`: the keys of JSON on which it has no clear lead.
    """
    baselines, answers, inputs = [], list(map(reference_of, rows)), inputs_of(rows)
    for name, predictions in baseline_predictions(rows, training, kind).items():
        result, scores = score_predictions(predictions, answers, kind, inputs=inputs)
        pairs = list(zip(scores, model_scores, strict=True))
        unbeaten = [key for key in kind.keys if not _leads(pairs, f"key_accuracy/{key}")]
        lead = paired_difference(pairs, main_score)
        result.pop("confusion", None)
        baselines.append({"name": name, **result, "lead": lead, "unbeaten_keys": unbeaten})
    return sorted(baselines, key=lambda baseline: -baseline["scores"][main_score]["value"])


def _leads(pairs: Sequence[tuple[Json, Json]], name: str) -> bool:
    """Return whether the second of each pair is ahead by more than noise, or cannot be, since it is always right."""
    lead = paired_difference(pairs, name)
    return not lead or lead["low"] > 0 or all(own.get(name, True) for _, own in pairs)


def baseline_predictions(rows: Sequence[Row], training: Sequence[Row], kind: AnswerKind) -> dict[str, list[str]]:
    """Return each baseline's predictions for `rows`. They and the `training` rows are conversations in TRL's format."""
    predictions = {"commonest answer": [_commonest_answer(rows)] * len(rows)}
    if kind.name == "text":
        predictions["input itself"] = inputs = inputs_of(rows)
        predictions["first sentence"] = [_SENTENCE_END.split(text, maxsplit=1)[0] for text in inputs]
    turns = [turn for row in training for turn in each_turn(row) if text_of(turn).strip() and reference_of(turn)]
    if len(set(map(reference_of, turns))) > 1:
        predictions |= _fitted_predictions(rows, turns[:FITTED_ROWS], kind)
    return predictions


def _commonest_answer(rows: Sequence[Row]) -> str:
    """Return the commonest of the answers that have the commonest tools. All answers without a call count as one."""
    answers = [answer for answer in map(reference_of, rows) if answer]
    tools = {answer: tuple(call["name"] for call in as_calls(answer)) for answer in answers}
    ((commonest, _),) = Counter(tools[answer] for answer in answers).most_common(1)
    return Counter(answer for answer in answers if tools[answer] == commonest).most_common(1)[0][0]


def _fitted_predictions(rows: Sequence[Row], training: Sequence[Row], kind: AnswerKind) -> dict[str, list[str]]:
    texts, asked = list(map(text_of, training)), list(map(text_of, rows))
    answers = [str(reference_of(row)) for row in training]
    classifier, predictions = Classifier(texts, asked), {}
    if kind.tags and kind.tags[0].key is None:
        (tag_set,) = kind.tags
        predicted_tags = classifier.predict_tags(dict(enumerate(map(tag_set.in_answer, answers))))
        return {"TF-IDF classifier": [as_text(tag_set.as_value(tags)) for tags in predicted_tags]}
    if 2 * sum(kind.label_of(answer) is not None for answer in answers) > len(answers):
        predictions["TF-IDF classifier"] = classifier.predict(dict(enumerate(answers)))
    else:
        predictions["nearest training row"] = [answers[index] for index in classifier.nearest()]

    if kind.are_edits:
        predictions["CRF"] = _edited(inputs_of([*training, *rows]), answers)
    elif kind.name in ("json", "tool_calls") or 2 * sum(map(bool, map(find_words, answers, texts))) > len(answers):
        objects = [_as_object(answer, kind) for answer in answers]
        predicted, copies = predict_objects(texts, objects, asked, classifier, [str(own.key) for own in kind.tags])
        words = Counter(answer for answer, own in zip(answers, objects, strict=True) if not own)
        without_fields = max(words, key=words.__getitem__, default="")
        name = "CRF" if copies else "TF-IDF classifier"
        predictions[name] = [_as_answer(own, kind) if own else without_fields for own in predicted]
    return predictions


def _as_object(answer: str, kind: AnswerKind) -> Json:
    """Return an answer under the name of each tool that it calls, or else under one key. Other words give {}."""
    if kind.name == "tool_calls":
        return {call["name"]: call["arguments"] for call in as_calls(answer)}
    value = as_json(as_trained(answer, kind.tags, as_lists=True)) if kind.name == "json" else answer
    return {} if value is None else {"answer": value}


def _as_answer(value: Json, kind: AnswerKind) -> str:
    if kind.name == "tool_calls":
        return as_text([{"name": name, "arguments": arguments} for name, arguments in value.items()])
    return as_text(value["answer"])


def _edited(inputs: Sequence[str], answers: Sequence[str]) -> list[str]:
    """Learn the commonest edits from the first `inputs`, which have these `answers`, and make them in the others."""
    training = []
    for source, answer in zip(inputs, answers, strict=False):
        tokens = [*tokens_of(source), ""]  # the empty token takes what is added at the end
        spans = []
        for start, end, text in sorted(edits_between(source, answer)):
            # A tag says what to write in place of its span, and whether to keep the span, for an insertion before it.
            spans.append(Span(start, max(end, start + 1), (text, start == end)))
        training.append((Text(tokens), spans))
    commonest = dict(Counter(span.tag for _, spans in training for span in spans).most_common(_MOST_REPLACEMENTS))
    training = [(text, [span for span in spans if span.tag in commonest]) for text, spans in training]

    asked = [Text([*tokens_of(source), ""]) for source in inputs[len(answers) :]]
    for (tokens, _), spans in zip(asked, find_spans(training, asked), strict=True):
        for start, end, (text, keeps_span) in reversed(spans):
            tokens[start : start if keeps_span else end] = [text]
    return ["".join(tokens).strip() for tokens, _ in asked]
