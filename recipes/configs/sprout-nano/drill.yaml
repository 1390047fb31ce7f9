# Teaches copying from the instruction. In a short excerpt many more tokens depend on the prompt than in a story,
# and a word that was swapped in cannot be guessed from its context.
derive_instructions: true
draws: 1
drills: 5
swap_rate: 0.4
extra_fields_rate: 0.3
sentence_rate: 0.6
word_weight: 8
repeat_weight: 0.5
sentence_weight: 4

optim: muon
learning_rate: 2.0e-3
weight_decay: 0.1
per_device_train_batch_size: 48
max_steps: 1250
eval_steps: 250
logging_steps: 10
seed: 1337
data_seed: 1
license: mit
