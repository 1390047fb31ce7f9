"""A preference pair from scored answers to one prompt."""

from sprout_hf.data.encoding import Encoder
from sprout_hf.data.messages import message
from sprout_hf.data.records import Row, Unusable
from sprout_hf.evaluation.prompts import Answer, Prompt


def best_against_worst(prompt: Prompt, scored: list[tuple[float, Answer]], encoder: Encoder) -> Row | None:
    usable = [(value, answer) for value, answer in scored if _trainable(prompt, answer, encoder)]
    # Training closes every answer with a stop token, so a chosen answer must have had one.
    best = max((item for item in usable if item[1].ended), key=lambda item: item[0], default=None)
    # Rejecting one that stopped at another token would count against the right stop token, just where it belongs.
    worst = min(
        (item for item in usable if item[1].ended or not item[1].stopped), key=lambda item: item[0], default=None
    )
    if best is None or worst is None or best[0] <= worst[0] or best[1].text.strip() == worst[1].text.strip():
        return None
    sides = {"chosen": [message("assistant", best[1].text)], "rejected": [message("assistant", worst[1].text)]}
    return prompt.row(**sides) | {"score_chosen": best[0], "score_rejected": worst[0]}


def _trainable(prompt: Prompt, answer: Answer, encoder: Encoder) -> bool:
    try:
        encoder.check(answer.text)
        encoder.row(prompt.row(completion=[message("assistant", answer.text)]))
    except Unusable:
        return False
    return bool(answer.text.strip())
