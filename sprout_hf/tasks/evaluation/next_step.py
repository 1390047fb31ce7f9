"""Choose the next step that an evaluation's figures call for, with its command."""

import shlex
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from sprout_hf.loading.names import RUN_FILE, load_record
from sprout_hf.storage import Json
from sprout_hf.tasks.definition.answers import AnswerKind, reference_of
from sprout_hf.tasks.runs.trained_rows import SAMPLE_FILE, VALIDATION_FILE
from sprout_hf.tasks.scoring.intervals import FEWEST_ROWS
from sprout_hf.tasks.scoring.tags import labels_of
from sprout_hf.tokenization.rows import Row
from sprout_hf.utils.display import counted, listed

_HARMLESS_TRAINED_SHARE = 0.02  # so few trained rows get their warning, but move a score by less than its interval
_GOOD_ENOUGH = 0.9  # for both the main score and the share of rows that are wholly right
_CONVINCING_ROWS = 50
_STILL_FALLING = 0.85  # the last validation loss over the lowest earlier one
_WEAKEST_LABELS, _FEWEST_MISSES = 3, 2
_CERTAIN = 0.9
_CLASSIFIER = """import json
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline

rows = [json.loads(line) for line in open({path!r}, encoding="utf-8")]
tf_idf = TfidfVectorizer(analyzer="char_wb", ngram_range=(2, 5), sublinear_tf=True)
classifier = make_pipeline(tf_idf, LogisticRegression(C=100))
classifier.fit([row["prompt"][-1]["content"] for row in rows], [row["completion"][-1]["content"] for row in rows])
print(classifier.predict(["Your text here"]))"""


def next_step(report: Json, model: str, source: str, kind: AnswerKind, training: Sequence[Row]) -> Json | None:
    """Return the `advice` on the report's best model, whose folder or Hub id is `model`, and the `command` for it.

    Args:
        source: The name of the rows that were scored.
        training: The rows that the model was trained on, as far as they are known.
    """
    best = report["models"][report["best_model"]]
    if not report["baselines"] or best.get("served"):
        return None
    rows = sum(bool(sample["answer"]) for sample in best["samples"])
    more_rows = _command("evaluate", model, "--prompts", "MORE_ROWS.csv")
    if (best["trained_on"] or 0) > _HARMLESS_TRAINED_SHARE * len(best["samples"]):
        is_all = best["trained_on"] == len(best["samples"])
        command = more_rows if is_all else _command("evaluate", model, "--prompts", source, "--skip_trained")
        return _step("Score it on rows that it was not trained on.", command)
    if rows < FEWEST_ROWS:
        return _step(f"{counted(rows, 'row')} cannot show how good it is. Score it on more labelled rows.", more_rows)
    if not Path(model, SAMPLE_FILE).is_file():  # it is not a run's folder, so its training is not known
        return None

    baseline = report["baselines"][0]
    is_good = min(best["wholly_right"] / rows, best["scores"][report["main_score"]]["value"]) >= _GOOD_ENOUGH
    if not is_good and _is_still_learning(best["curves"].get("eval_loss", [])):
        return _step("Its validation loss was still falling when the run ended, so train it longer.", _longer(model))
    if baseline["lead"]["value"] <= 0 and baseline["name"] == "TF-IDF classifier" and kind.name == "labels":
        advice = "The TF-IDF classifier does at least as well and needs no language model, so use it, in Python."
        return _step(advice, _CLASSIFIER.format(path=str(Path(model, SAMPLE_FILE))))
    if is_good and rows < _CONVINCING_ROWS:
        return _step(f"It looks good, but {rows} rows are few. Score it on more before you rely on it.", more_rows)
    if is_good:
        return _step("It is ready to use.", _command("predict", model, "NEW_ROWS.csv", "--out", "predictions.csv"))
    add_rows = _train(model, f"{model}-2", "NEW_ROWS.csv")
    if baseline["lead"]["value"] <= 0:
        advice = f"So far the {baseline['name']} is the better choice. To pass it, train on more labelled rows."
        return _step(advice, add_rows)
    weakest = _weakest_labels(best["samples"], kind, training)
    if weakest:
        return _step(f"Label more rows of {listed(weakest)}, which it often misses, and continue training.", add_rows)
    wrong = [sample for sample in best["samples"] if sample["answer"] and not sample["is_right"]]
    certain = sum((sample["probability"] or 0) >= _CERTAIN for sample in wrong)
    if 3 * certain >= len(wrong):
        advice = (
            f"It is sure of {certain} of its {len(wrong)} wrong answers, which often means that similar rows are "
            "labelled differently. Review the doubtful training rows."
        )
        return _step(advice, _command("review", model, Path(model, SAMPLE_FILE)))
    return _step(
        "Its mistakes are spread out, and it is unsure of most. Label more rows, and continue training.", add_rows
    )


def _step(advice: str, command: str) -> Json:
    return {"advice": advice, "command": command}


def _command(*words: object) -> str:
    return shlex.join(["sprout", *map(str, words)])


def _train(model: str, out: str, *data: object) -> str:
    lora = ["--use_peft"] if load_record(model, RUN_FILE).get("settings", {}).get("use_peft") else []
    return _command("sft", "--model_name_or_path", model, *lora, "--dataset_name", *data, "--output_dir", out)


def _longer(model: str) -> str:
    held_out = Path(model, VALIDATION_FILE)
    validation = ["--validation", held_out] if held_out.is_file() else []
    return _train(model, f"{model}-longer", Path(model, SAMPLE_FILE), *validation)


def _is_still_learning(validation_losses: Sequence[Sequence[float]]) -> bool:
    losses = [loss for _, loss in validation_losses]
    return len(losses) > 1 and losses[-1] < _STILL_FALLING * min(losses[:-1])


def _weakest_labels(samples: Sequence[Json], kind: AnswerKind, training: Sequence[Row]) -> list[str]:
    """Return the labels or tags that are missed most often, of those that it misses in half of their rows or more."""
    support, misses = Counter[str](), Counter[str]()
    for sample in samples:
        expected = labels_of(sample["answer"] or "", kind)
        support.update(expected)
        misses.update(sorted(expected - labels_of(sample["prediction"], kind)))
    trained = Counter(label for row in training for label in labels_of(reference_of(row) or "", kind))
    weak = [label for label, count in misses.most_common() if count >= max(_FEWEST_MISSES, support[label] / 2)]
    return [f"{label!r} ({counted(trained[label], 'training row')})" for label in weak[:_WEAKEST_LABELS]]
