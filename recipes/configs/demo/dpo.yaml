# Without the likelihood term, DPO mostly makes the stories longer. With more of it, they repeat themselves.
use_peft: true
loss_type: [sigmoid, sft]
loss_weights: [1, 1]
beta: 0.2
word_weight: 2
repeat_weight: 0.02
sentence_weight: 4
learning_rate: 5.0e-4
num_train_epochs: 2
per_device_train_batch_size: 8
