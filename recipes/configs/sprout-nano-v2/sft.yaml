# One more pass from sprout-nano-v1, on twice the stories. With many words in an instruction, more tokens teach which
# of them are still owed.
model_name_or_path: sprout-nano-v1
derive_instructions: true
draws: 1
drills: 1
max_words: 8
swap_rate: 0.05
extra_fields_rate: 0.2
sentence_rate: 0.6
word_weight: 6
repeat_weight: 0.2
sentence_weight: 10
copy_weight: 2
replay_rows: 1
replay_weight: 0.1

optim: muon
learning_rate: 1.5e-3
weight_decay: 0.1
per_device_train_batch_size: 64
num_train_epochs: 1
eval_steps: 250
save_steps: 50
logging_steps: 10
seed: 1337
data_seed: 3
license: mit
