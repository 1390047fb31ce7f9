# DPO alone cuts repetition by copying less from the prompt, which loses the words and the sentence.
# The weighted likelihood of the chosen story holds on to them.
rounds: 4
num_prompts: 256
num_samples: 4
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
