"""Files in, TRL's rows out. Reading is a pipeline of functions:

data = open_data(["tickets.csv"], "supervised", options)
rows = transform_rows(data, split_rows(data))
"""
