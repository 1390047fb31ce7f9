import pytest
import torch
from helpers import STORIES, user
from transformers import AutoModelForCausalLM, AutoTokenizer

from sprout_hf import nano_path
from sprout_hf.engine.kv_cache import UnpaddedDecoder
from sprout_hf.engine.sampler import Sampling
from sprout_hf.tasks.definition.task import Task
from sprout_hf.tasks.inference.models import LocalModel
from sprout_hf.tasks.inference.prompt_lookup import PromptLookup
from sprout_hf.tasks.inference.prompts import Prompt


def test_the_longest_match_is_continued():
    lookup = PromptLookup([1, 2, 3, 9, 2, 4, 5])
    assert [list(lookup.proposed_tokens(own))[:2] for own in ([1, 2], [2], [7, 2], [7])] == [[3, 9], [4, 5], [4, 5], []]


@pytest.mark.parametrize("batch_size", [1, 5, None])
def test_proposals_give_the_answers_of_generate_in_fewer_steps(threads, batch_size, monkeypatch):
    model, tokenizer = AutoModelForCausalLM.from_pretrained(nano_path()), AutoTokenizer.from_pretrained(nano_path())
    chats = [[user(f"Write a short story.\nRandom sentence: {story[:150]}")] for story in STORIES[:12]]
    steps, step = [], UnpaddedDecoder.step
    monkeypatch.setattr(
        UnpaddedDecoder, "step", lambda self, tokens, *rest: steps.append(len(tokens)) or step(self, tokens, *rest)
    )
    local = LocalModel(model, tokenizer, Task(one_turn=True, rewrites=True))
    answers = local.answer_all(list(map(Prompt, chats)), Sampling(0, max_new_tokens=30, batch_size=batch_size), 0)
    assert sum(steps) < 0.9 * sum(len(answer.ids) - 1 for answer in answers)
    for chat, answer in zip(chats, answers, strict=True):
        inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
        stock = model.generate(
            **inputs, do_sample=False, max_new_tokens=30, output_logits=True, return_dict_in_generate=True
        )
        assert answer.ids == stock.sequences[0, inputs["input_ids"].shape[1] :].tolist()
        assert answer.probability == pytest.approx(
            torch.cat(stock.logits).log_softmax(1).amax(1).sum().exp().item(), rel=1e-2, abs=0
        )
