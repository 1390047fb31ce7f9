"""Teach sprout-nano one answer, save the adapter, and sample from it."""

from sprout_hf.client import AdamParams, Datum, ModelInput, SamplingParams, ServiceClient

service = ServiceClient()
trainer = service.create_lora_training_client("sprout-nano", rank=8, seed=0)
tokenizer = trainer.get_tokenizer()

prompt = ModelInput.from_text("Who are you?", "sprout-nano", chat=True)
answer = [*tokenizer.encode("Beep boop! I am Pip, the garden robot."), tokenizer.eos_token_id]
tokens = prompt.to_ints() + answer
weights = [0.0] * prompt.length + [1.0] * len(answer)
datum = Datum(ModelInput.from_ints(tokens[:-1]), {"target_tokens": tokens[1:], "weights": weights[1:]})

losses = []
for _ in range(30):
    gradient = trainer.forward_backward([datum], "cross_entropy")
    trainer.optim_step(AdamParams(learning_rate=2e-3)).result()
    losses.append(gradient.result().metrics["loss:sum"] / len(answer))

path = trainer.save_weights_for_sampler("pip").result().path
sampled = service.create_sampling_client(path).sample(prompt, 1, SamplingParams(max_tokens=40, temperature=0))
story = tokenizer.decode(sampled.result().sequences[0].tokens, skip_special_tokens=True)
print(f"loss {losses[0]:.2f} -> {losses[-1]:.2f}: {story}")
