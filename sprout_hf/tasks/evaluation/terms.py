"""What a report's scores and baselines mean, in words for someone who has not read the manual."""

_PRECISION = "of the {} that the model gave, the share that is right"
_RECALL = "of the expected {}, the share that the model gave"
_F1 = "precision and recall in one score, which is high only if both are"


def _pooled(name: str, things: str, summary: str) -> dict[str, str]:
    return {
        f"{name}_f1": f"{summary}: {_F1}",
        f"{name}_precision": _PRECISION.format(things),
        f"{name}_recall": _RECALL.format(things),
    }


_SCORES = {
    **_pooled("minority", "rarer answers", "counts only the answers that are not the usual one"),
    **_pooled("field", "values", "counts each value of the JSON"),
    **_pooled("tag", "tags", "micro F1, which counts each tag of each row"),
    **_pooled("call", "calls", "counts each whole call"),
    **_pooled("argument", "arguments", "counts each argument"),
    **_pooled("edit", "changes", "counts each change to the input"),
    "accuracy": "the share of rows with the right label",
    "macro_f1": "the mean F1 of all labels or tags, in which a rare one counts as much as a common one",
    "tags_equal": "the share of rows with no tag missing and none too many",
    "json_equal": "the share of rows in which every value is right",
    "key_accuracy": "the share of rows in which this field is right",
    "json_parses": "the share of answers that are valid JSON",
    "calls_equal": "the share of rows with the right tool and all its arguments",
    "right_tool": "the share of rows that call the right tool",
    "rouge1": "the overlap with the expected answer, in single words",
    "rouge2": "the same, in pairs of words",
    "rougeL": "the same, in words that come in the right order",
    "token_f1": "the overlap of words, in any order",
    "exact_match": "the share of answers that are the expected text, letter for letter",
    "ended": "the share of answers that the model finished by itself",
    "reward": "the mean of what the reward function gave",
    "chosen_wins_per_token": "the share of pairs in which the model finds the chosen answer likelier",
    "chosen_wins": "the same, without allowing for the answers' lengths",
    "judge_loss": "how much the answers surprise another model; lower is more fluent",
    "instruction_loss": "how much the expected answers surprise the model; lower is better",
    "base_loss": "how much plain text surprises the model; lower is better",
    "bits_per_byte": "the same, in a unit that holds across tokenizers",
    "base_loss_change": "against the first model; a rise means that it has forgotten plain text",
}

BASELINES = {
    "commonest answer": "always gives the answer that most rows have",
    "input itself": "copies its input",
    "first sentence": "copies its input's first sentence",
    "TF-IDF classifier": "goes by the letters in a text, and trains in seconds",
    "CRF": "marks the words to copy or change, and trains in seconds",
    "nearest training row": "copies the answer of the most similar training row",
}


def meaning_of(score: str) -> str:
    return _SCORES.get(score.partition("/")[0], "")
