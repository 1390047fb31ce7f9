# 3.0M parameters. A narrow MLP buys depth, which following an instruction needs more.
vocab_size: 4096
hidden_size: 192
intermediate_size: 384
num_hidden_layers: 6
num_attention_heads: 4
max_position_embeddings: 512

optim: muon
learning_rate: 3.0e-3
weight_decay: 0.1
per_device_train_batch_size: 8
max_steps: 1000  # 4.1M tokens: two passes over 10,000 stories
eval_steps: 250
logging_steps: 10
seed: 1337
license: mit
