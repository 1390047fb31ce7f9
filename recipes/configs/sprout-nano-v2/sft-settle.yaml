# Under the rounds' heavy token weights, stories come to end at <|endoftext|>. A light pass over the last round's chosen
# stories brings the stop token back. A higher word weight gets more words in, by overusing them.
word_weight: 3.5
repeat_weight: 0.05
sentence_weight: 2
learning_rate: 1.0e-4
per_device_train_batch_size: 16
num_train_epochs: 1
validation_fraction: 0
seed: 1337
license: mit
