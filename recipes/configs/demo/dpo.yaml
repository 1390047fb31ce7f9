use_peft: true
loss_type: [sigmoid, sft]
word_weight: 16
repeat_weight: 0.1
learning_rate: 8.0e-4
per_device_train_batch_size: 8
