# The likelihood term teaches the requested words. With less of it, DPO mostly makes the stories longer.
use_peft: true
loss_type: [sigmoid, sft]
loss_weights: [1, 2]
beta: 0.05
word_weight: 4
repeat_weight: 0.02
sentence_weight: 4
learning_rate: 5.0e-4
per_device_train_batch_size: 8
