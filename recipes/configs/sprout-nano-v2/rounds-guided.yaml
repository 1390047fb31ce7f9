# One round whose chosen stories are guided, so that they all have their words and their sentence.
rounds: 1
guide: true
num_prompts: 256
num_samples: 4
num_eval_prompts: 8
mix_words: true
loss_type: [sigmoid, sft]
loss_weights: [3, 1]
beta: 0.05
word_weight: 10
repeat_weight: 0.05
sentence_weight: 25
copy_weight: 25

optim: muon
learning_rate: 3.0e-4
lr_scheduler_type: constant
warmup_steps: 0
per_device_train_batch_size: 16
seed: 1337
license: mit
