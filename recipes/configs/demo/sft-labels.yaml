columns: prompt=Sentence,completion=Place
learning_rate: 1.0e-3
