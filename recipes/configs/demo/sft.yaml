# The steps of `sprout demo`, sized for two CPU cores.
use_peft: true
lora_r: 16
lora_alpha: 32
learning_rate: 3.0e-3
per_device_train_batch_size: 8
max_steps: 32
word_weight: 8
repeat_weight: 0.1
sentence_weight: 4
