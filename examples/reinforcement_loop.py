"""Reward sprout-nano for opening a story with a cat in it."""

from statistics import fmean

from sprout_hf.client import AdamParams, Datum, ModelInput, SamplingParams, ServiceClient

trainer = ServiceClient().create_lora_training_client("sprout-nano", rank=8, seed=0)
tokenizer = trainer.get_tokenizer()
prompt = ModelInput.from_text("Write a short story.", "sprout-nano", chat=True)
unscored = [0.0] * (prompt.length - 1)

mean_rewards = []
for step in range(12):
    sampler = trainer.save_weights_and_get_sampling_client()
    sequences = sampler.sample(prompt, 32, SamplingParams(max_tokens=20, seed=step)).result().sequences
    rewards = [float(" cat" in tokenizer.decode(sequence.tokens)) for sequence in sequences]
    mean_rewards.append(fmean(rewards))
    data = []
    for sequence, reward in zip(sequences, rewards, strict=True):
        tokens = prompt.to_ints() + sequence.tokens
        advantages = unscored + [reward - mean_rewards[-1]] * len(sequence.tokens)
        inputs = {"target_tokens": tokens[1:], "logprobs": unscored + sequence.logprobs, "advantages": advantages}
        data.append(Datum(ModelInput.from_ints(tokens[:-1]), inputs))
    trainer.forward_backward(data, "importance_sampling").result()
    trainer.optim_step(AdamParams(learning_rate=1e-3))
    print(f"step {step}: {mean_rewards[-1]:.0%} have a cat")
