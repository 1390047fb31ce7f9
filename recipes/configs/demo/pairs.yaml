num_prompts: 128
num_samples: 6
