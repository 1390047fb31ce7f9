"""Run by `test_server.py`, in an environment with SDK 0.15."""

import os
import sys

import tinker

assert tinker.__version__.startswith("0.15.") and os.environ["TINKER_BASE_URL"].startswith("http://127.0.0.1:")
service = tinker.ServiceClient()
trainer = service.create_lora_training_client(sys.argv[1], rank=8, seed=0)
ids = trainer.get_tokenizer().encode("Beep boop! I am Pip.")
data = [tinker.Datum(model_input=tinker.ModelInput.from_ints(ids[:-1]),
                     loss_fn_inputs={"target_tokens": ids[1:], "weights": [1.0] * (len(ids) - 1)})]  # fmt: skip
for _ in range(15):
    trainer.forward_backward(data, "cross_entropy")
    trainer.optim_step(tinker.AdamParams(learning_rate=3e-3)).result()
restored = service.create_training_client_from_state_with_optimizer(trainer.save_state("old").result().path)
losses = [own.forward(data, "cross_entropy").result().metrics["loss:sum"] for own in (trainer, restored)]
assert losses[0] == losses[1] < 2, losses
sampler, params = (
    restored.save_weights_and_get_sampling_client(),
    tinker.SamplingParams(max_tokens=len(ids) - 1, temperature=0),
)
assert sampler.sample(tinker.ModelInput.from_ints(ids[:1]), 1, params).result().sequences[0].tokens == ids[1:]
assert abs(sum(sampler.compute_logprobs(tinker.ModelInput.from_ints(ids)).result()[1:]) + losses[0]) < 1e-3
