# The original Sprout's instruction tuning. Not run with this package.
# Add --model_name_or_path, and --exclude with the pretraining validation stories.
dataset_name: roneneldan/TinyStoriesInstruct

learning_rate: 3.0e-5
warmup_steps: 100
weight_decay: 0.1
per_device_train_batch_size: 16
gradient_accumulation_steps: 8
num_train_epochs: 1
eval_steps: 500
logging_steps: 10
seed: 1337
