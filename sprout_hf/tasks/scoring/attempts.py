"""Hand a sampled answer to the reward functions, which only training and evaluation import."""

from functools import partial

from transformers import PreTrainedTokenizerBase

from sprout_hf.tasks.inference.prompts import Answer, Prompt
from sprout_hf.tokenization.chat import ChatFormat
from sprout_hf.tokenization.rows import message
from sprout_hf.trainers.rewards import Attempt


def as_attempt(prompt: Prompt, answer: Answer, tokenizer: PreTrainedTokenizerBase) -> Attempt:
    """Return the answer as the rewards take it. As in TRL, its text has no special tokens."""
    text = str(tokenizer.decode(answer.ids, skip_special_tokens=True))
    whole = partial(ChatFormat(tokenizer).with_reasoning, prompt.messages, prompt.template_kwargs, answer.ids)
    return Attempt(prompt.messages, [message("assistant", text)], answer.ids, answer.ended, prompt.example, whole)
