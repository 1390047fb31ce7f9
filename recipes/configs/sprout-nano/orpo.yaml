# For comparison with rounds.yaml: ORPO on the first round's pairs. It is not part of the chain.
# The odds are of a mean over some 200 tokens, so they need a far larger weight than the paper's 0.1.
beta: 10
optim: muon
learning_rate: 2.0e-4
lr_scheduler_type: constant
warmup_steps: 0
per_device_train_batch_size: 16
seed: 1337
license: mit
