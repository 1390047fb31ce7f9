# A last round at a falling rate, since the scores swing from round to round at the constant one.
rounds: 1
num_prompts: 256
num_samples: 4
num_eval_prompts: 8
mix_words: true
loss_type: [sigmoid, sft]
loss_weights: [3, 1]
beta: 0.05
word_weight: 18
repeat_weight: 0.05
sentence_weight: 25
copy_weight: 25

optim: muon
learning_rate: 1.5e-4
lr_scheduler_type: linear
warmup_steps: 0
per_device_train_batch_size: 16
seed: 7
license: mit
