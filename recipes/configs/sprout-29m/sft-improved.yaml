# sft.yaml, with what helped sprout-nano. NOT YET RUN: the weights are a starting point, and no result is claimed.
# Drills and swapped words need derived instructions, so they do not apply to TinyStoriesInstruct's own.
dataset_name: roneneldan/TinyStoriesInstruct
word_weight: 8
repeat_weight: 0.3
sentence_weight: 8
replay_dataset: roneneldan/TinyStories
replay_rows: 8

learning_rate: 3.0e-4
warmup_steps: 100
weight_decay: 0.1
per_device_train_batch_size: 16
gradient_accumulation_steps: 8
num_train_epochs: 1
eval_steps: 500
logging_steps: 10
seed: 1337
