import pytest
import torch
from datasets import Dataset
from helpers import WITHOUT_PACKAGE, gradients, logits_of, python, tiny_model, user, weights
from transformers import (
    AutoModel,
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForSeq2Seq,
    TextIteratorStreamer,
    Trainer,
    TrainingArguments,
    pipeline,
)

from sprout_hf import SproutConfig, SproutForCausalLM, SproutModel

both_positions = pytest.mark.parametrize("positions", ["rope", "learned"])


def test_main_size_and_initialisation():
    model = SproutForCausalLM(SproutConfig())
    layer = model.model.layers[0]
    assert model.num_parameters() == 29_368_832
    assert layer.mlp.up_proj.weight.std().item() == pytest.approx(0.02, rel=0.02)
    for projection in (layer.mlp.down_proj, layer.self_attn.o_proj):
        assert projection.weight.std().item() == pytest.approx(0.02 / 4, rel=0.02)
    assert model.model.embed_tokens.weight[model.config.pad_token_id].any()


@both_positions
def test_reloading_keeps_the_logits_and_the_tie(positions):
    model = tiny_model(position_embedding_type=positions)
    model.save_pretrained("m")
    for attention in ("sdpa", "eager"):
        loaded = AutoModelForCausalLM.from_pretrained("m", attn_implementation=attention)
        torch.testing.assert_close(logits_of(loaded), logits_of(model))
        assert loaded.lm_head.weight is loaded.model.embed_tokens.weight
    assert isinstance(AutoModel.from_pretrained("m"), SproutModel)


@pytest.mark.long
def test_a_run_loads_where_the_package_is_not_installed(tuned):
    code = """
import torch
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer
options = dict(trust_remote_code=True)
model = AutoModelForCausalLM.from_pretrained(sys.argv[1], **options)
AutoModel.from_pretrained(sys.argv[1], **options)
ids = AutoTokenizer.from_pretrained(sys.argv[1], **options)("Beep  boop, 1234!", return_tensors="pt").input_ids
print(model.generate(ids, max_new_tokens=9).tolist())
"""
    ids = AutoTokenizer.from_pretrained(tuned)("Beep  boop, 1234!", return_tensors="pt").input_ids
    expected = AutoModelForCausalLM.from_pretrained(tuned).generate(ids, max_new_tokens=9)
    assert python(WITHOUT_PACKAGE + code, tuned).strip() == str(expected.tolist())


@pytest.mark.long
def test_importing_the_package_is_enough_to_register_it(tiny):
    code = "import sys, sprout_hf, transformers\nprint(transformers.AutoConfig.from_pretrained(sys.argv[1]).__module__)"
    assert python(code, tiny).startswith("sprout_hf.")


@both_positions
def test_cached_and_left_padded_generation_equal_the_plain_loop(positions):
    model, prompts = tiny_model(position_embedding_type=positions), [[5, 6, 7, 8, 9, 10], [11, 12]]
    expected = []
    for ids in map(list, prompts):
        for _ in range(12):
            ids.append(model(torch.tensor([ids])).logits[0, -1].argmax().item())
        expected.append(ids[-12:])
    batch = torch.tensor([prompts[0], [0] * 4 + prompts[1]])
    for options in ({}, {"use_cache": False}, {"cache_implementation": "static"}):
        output = model.generate(batch, attention_mask=batch != 0, max_new_tokens=12, eos_token_id=None, **options)
        assert output[:, 6:].tolist() == expected


def test_the_cache_also_goes_by_its_old_name():
    model, ids = tiny_model(), torch.arange(10)[None]
    step = model(ids[:, 9:], past_key_values=model(ids[:, :9]).cache)
    torch.testing.assert_close(step.logits[0, -1], model(ids).logits[0, -1], atol=1e-5, rtol=0)


def test_generate_pipeline_and_streamer_stop_at_the_end_token(tuned):
    model, tokenizer = AutoModelForCausalLM.from_pretrained(tuned), AutoTokenizer.from_pretrained(tuned)
    messages = [user("Write a short story.\nWords: garden")]
    inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    streamer = TextIteratorStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
    torch.manual_seed(0)
    output = model.generate(**inputs, streamer=streamer, do_sample=True, top_k=5)[0, inputs.input_ids.shape[1] :]
    story = tokenizer.decode(output[:-1])
    assert output[-1] == tokenizer.eos_token_id and len(output) > 20
    assert "".join(streamer) == story
    torch.manual_seed(0)
    reply = pipeline("text-generation", str(tuned), device="cpu")(messages, top_k=5, temperature=1.0)
    assert reply[0]["generated_text"][-1] == {"role": "assistant", "content": story}


@both_positions
def test_the_context_is_a_hard_limit(positions):
    model = tiny_model(position_embedding_type=positions, max_position_embeddings=16)
    ids = torch.arange(18)[None]
    with pytest.raises(ValueError, match="17 tokens, but this model's context is 16"):
        model(ids[:, :17])
    with pytest.raises(ValueError, match="context is 16"):
        model(ids, labels=ids)
    with pytest.raises(ValueError, match="fills the context"):
        model.generate(ids[:, :16])
    assert model.generate(ids[:, :4], max_new_tokens=99, eos_token_id=None).shape[1] == 16


@both_positions
def test_a_training_row_may_have_one_token_more_than_the_context(positions):
    model, ids = tiny_model(position_embedding_type=positions, max_position_embeddings=16), torch.arange(17)[None]
    expected = torch.nn.functional.cross_entropy(model(ids[:, :16]).logits[0], ids[0, 1:])
    for mask in (None, torch.ones_like(ids)):
        torch.testing.assert_close(model(ids, attention_mask=mask, labels=ids).loss, expected)


def test_packed_positions_isolate_documents_even_with_the_default_cache():
    model = tiny_model()
    packed = model(torch.tensor([[1, 2, 3, 7, 8]]), position_ids=torch.tensor([[0, 1, 2, 0, 1]])).logits[:, 3:]
    torch.testing.assert_close(packed, model(torch.tensor([[7, 8]])).logits)


def test_activation_checkpointing_keeps_the_gradients():
    model, ids = tiny_model().train(), torch.arange(20)[None]
    model(ids, labels=ids).loss.backward()
    expected, calls = gradients(model), []
    model.activation_checkpointing_enable()
    model.model.layers[0].mlp.up_proj.register_forward_hook(lambda *_: calls.append(1))
    model(ids, labels=ids).loss.backward()
    torch.testing.assert_close(gradients(model), expected)
    assert len(calls) == 2


def test_plain_trainer_weights_accumulation_by_tokens(tiny, tokenizer):
    rows = Dataset.from_list([{"input_ids": list(range(n)), "labels": list(range(n))} for n in (2, 3, 90, 5, 200, 7)])
    for size in (1, 6):
        settings = {"per_device_train_batch_size": size, "gradient_accumulation_steps": 6 // size, "max_grad_norm": 0}
        args = TrainingArguments("out", max_steps=1, optim="sgd", learning_rate=1, use_cpu=True, **settings)
        collator = DataCollatorForSeq2Seq(AutoTokenizer.from_pretrained(tiny, padding_side="right"))
        trainer = Trainer(AutoModelForCausalLM.from_pretrained(tiny), args, collator, rows)
        trainer.train()
        trainer.save_model(f"by-{size}")
    torch.testing.assert_close(weights("by-1"), weights("by-6"))
