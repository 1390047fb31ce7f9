rounds: 1
loss_type: [sigmoid, sft]
