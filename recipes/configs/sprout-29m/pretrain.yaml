# The original Sprout's pretraining. Not run with this package.
dataset_name: roneneldan/TinyStories
vocab_size: 4096
hidden_size: 512
num_hidden_layers: 8
num_attention_heads: 8
max_position_embeddings: 512

learning_rate: 1.0e-3
warmup_steps: 300
weight_decay: 0.1
per_device_train_batch_size: 256  # 131,072 tokens; divide it by the number of processes
max_steps: 12000
logging_steps: 10
seed: 1337
