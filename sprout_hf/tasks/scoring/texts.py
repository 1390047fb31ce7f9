"""Score a text by how much of its reference answer it has."""

from collections import Counter
from types import SimpleNamespace

from sprout_hf.data.cells import cell_text
from sprout_hf.tasks.definition.words import WORD


def is_same_number(prediction: str, answer: str) -> bool:
    return answer[-1:].isdigit() and cell_text(prediction) == cell_text(answer)


def rouge(prediction: str, answer: str) -> dict[str, float]:
    from rouge_score.rouge_scorer import RougeScorer  # slow to import, and needed only for free text

    # On English this equals rouge-score's own tokenizer, which would drop every letter beyond a to z.
    tokenizer = SimpleNamespace(tokenize=lambda text: WORD.findall(text.lower().replace("_", " ")))
    scores = RougeScorer(["rouge1", "rouge2", "rougeL"], tokenizer=tokenizer).score(answer, prediction)
    return {name: float(score.fmeasure) for name, score in scores.items()}


def token_f1(prediction: str, answer: str) -> float:
    predicted, expected = (Counter(WORD.findall(text.casefold())) for text in (prediction, answer))
    if not predicted or not expected:
        return float(prediction == answer)
    return 2 * (predicted & expected).total() / (predicted.total() + expected.total())
