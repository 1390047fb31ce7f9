# Whole stories, each under several fresh instructions. A few drills keep the copying, and replay the base loss.
derive_instructions: true
draws: 2
drills: 1
swap_rate: 0.2
extra_fields_rate: 0.35
sentence_rate: 0.6
word_weight: 8
repeat_weight: 0.3
sentence_weight: 8
replay_rows: 1
replay_weight: 0.1

optim: muon
learning_rate: 1.5e-3
weight_decay: 0.1
per_device_train_batch_size: 32
num_train_epochs: 1
eval_steps: 250
logging_steps: 10
seed: 1337
data_seed: 2
license: mit
