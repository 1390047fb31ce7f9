use_peft: true
loss_type: [sigmoid, sft]
loss_weights: [3, 1]
word_weight: 8
repeat_weight: 0.02
sentence_weight: 8
learning_rate: 5.0e-4
per_device_train_batch_size: 8
