"""Constrain decoding to a task's labels, JSON Schema or tools, with llguidance.

A grammar allows the text that training gave the model, including what the chat template writes around an answer.
"""

import json
from collections.abc import Collection
from functools import cached_property, lru_cache
from typing import cast

import torch
from llguidance import LLMatcher, LLTokenizer
from llguidance.hf import from_tokenizer
from torch import Tensor
from transformers import PreTrainedTokenizerBase, TokenizersBackend

from sprout_hf.engine.linear import argmax
from sprout_hf.engine.sampler import Processor, Sampling
from sprout_hf.errors import SproutError, as_sprout_error
from sprout_hf.tasks.definition.task import Task
from sprout_hf.tasks.definition.tools import argument_schemas, arguments_grammar
from sprout_hf.tokenization.chat import ChatFormat, any_of
from sprout_hf.tokenization.rows import Row
from sprout_hf.tokenization.sequences import answer_tokens_of

_END_OF_REASONING = "</think>"
_CANNOT = "cannot constrain this model's answers, which --constrain false leaves free"


class Constraint(Processor):
    """Holds one answer to a grammar. With a `trigger`, the grammar begins only where the answer has that text."""

    def __init__(self, matcher: LLMatcher, vocabulary: LLTokenizer, trigger: str, greedy: bool) -> None:
        self.matcher, self.vocabulary, self.trigger, self.greedy = matcher, vocabulary, trigger, greedy
        self._started, self._consumed = not trigger, 0

    def _follow(self, tokens: list[int]) -> bool:
        """Give the matcher those of the answer's `tokens` that are new, and return whether the grammar has begun."""
        new, self._consumed = tokens[self._consumed :], len(tokens)
        if self._started:
            self.matcher.consume_tokens(new)
        elif new:
            _, found, rest = self.vocabulary.decode_str(tokens[-len(self.trigger) :]).partition(self.trigger)
            begun = self.vocabulary.tokenize_str(found + rest, parse_special=True)
            if found and self.matcher.validate_tokens(begun) == len(begun):
                self._started = self.matcher.consume_tokens(begun)
        return self._started

    def forced_tokens(self, tokens: list[int]) -> list[int]:
        return self.matcher.compute_ff_tokens() if self._follow(tokens) else []

    def __call__(self, tokens: list[int], scores: Tensor) -> None:
        """Rule out the `scores` of the tokens that cannot follow the answer's `tokens`."""
        if not self._follow(tokens):
            return
        # A trained model nearly always wants an allowed token, and checking one costs far less than masking all.
        if not self.greedy or not self.matcher.validate_tokens([int(argmax(scores[None]))]):
            allowed = torch.frombuffer(bytearray(self.matcher.compute_logit_bias()), dtype=torch.uint8)
            scores.masked_fill_(allowed[: len(scores)].to(scores.device) == 0, -torch.inf)
        if self.matcher.is_error():
            raise SproutError(f"{_CANNOT}: {self.matcher.get_error().splitlines()[0]}")


class Grammar:
    """A task's grammar for one model, which has `size` logits and ends an answer with one of `stop_tokens`."""

    def __init__(self, task: Task, tokenizer: PreTrainedTokenizerBase, size: int, stop_tokens: Collection[int]) -> None:
        self.task, self.tokenizer, self.size, self.stop_tokens = task, tokenizer, size, list(stop_tokens)
        self._compile = lru_cache(maxsize=64)(self._compile_uncached)

    def constraint(self, row: Row, sampling: Sampling) -> Constraint | None:
        """Return the constraint for a prompt with the tools and template arguments in `row`, if it has one."""
        matcher, trigger = self._compile(json.dumps(row))
        return Constraint(matcher.deep_copy(), self._vocabulary, trigger, not sampling.temperature) if matcher else None

    def _compile_uncached(self, row_json: str) -> tuple[LLMatcher | None, str]:
        row, chat, task = json.loads(row_json), ChatFormat(self.tokenizer), self.task
        rules, trigger = "", ""
        if task.constrained and task.has_fixed_form:
            before, after = map(self._literal, chat.around_answer(row))
            if task.has_preamble:
                trigger, before = _END_OF_REASONING, rf"{self._literal(_END_OF_REASONING)} /\s{{1,8}}/?"
            rules = f"start: {before} answer {after}\nanswer: {task.answer_grammar()}"
        elif row.get("tools") and (task.constrained or task.kind == "text"):
            rules, trigger = self._calling_rules(chat, row)
        if not rules:
            return None, ""
        if answer_tokens_of(self.tokenizer):  # llguidance would force fixed text as the base spells it
            rules = f'%llguidance {{"no_forcing": true}}\n{rules}'
        matcher = LLMatcher(self._vocabulary, rules, log_level=0)
        if matcher.is_error():
            raise SproutError(f"{_CANNOT}: {matcher.get_error().splitlines()[0]}")
        return matcher, trigger

    def _calling_rules(self, chat: ChatFormat, row: Row) -> tuple[str, str]:
        form = chat.call_format(row)
        if not form:
            return "", ""
        schemas = argument_schemas(row["tools"])
        if not schemas:
            return "", ""
        calls = [f"{self._literal(f'{name}{form.middle}')} {arguments_grammar(s)}" for name, s in schemas.items()]
        opening, trigger = form.opening, ""
        if self.task.has_preamble or self.task.kind == "text":
            opening = opening.rpartition(_END_OF_REASONING)[2].lstrip()
            trigger = opening.splitlines()[0]
        more = f"({self._literal(form.separator)} call)*" if form.separator else ""
        start = f"{self._literal(opening)} call {more} {self._literal(form.closing)}"
        return f"start: {start}\ncall: {' | '.join(calls)}", trigger

    def _literal(self, text: str) -> str:
        """Write `text` in Lark, where a special token goes by its id."""
        pieces = any_of(self._special_tokens).split(text)
        written = {piece: f"<[{token}]>" for piece, token in self._special_tokens.items()}
        return " ".join(written.get(piece) or json.dumps(piece, ensure_ascii=False) for piece in pieces if piece)

    @cached_property
    def _special_tokens(self) -> dict[str, int]:
        added = self.tokenizer.get_added_vocab().items()
        return {text: token for text, token in added if self._vocabulary.is_special_token(token)}

    @cached_property
    def _vocabulary(self) -> LLTokenizer:
        with as_sprout_error(_CANNOT):
            size = max(self.size, len(self.tokenizer))
            return from_tokenizer(cast(TokenizersBackend, self.tokenizer), size, self.stop_tokens, slices=[])
