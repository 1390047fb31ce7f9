use_peft: true
loss_type: [sigmoid, sft]
learning_rate: 5.0e-4
per_device_train_batch_size: 8
