num_prompts: 80
num_samples: 4
