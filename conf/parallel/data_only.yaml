# Every rank holds the whole model, and its share of the optimizer state.
tensor: 1
pipeline: 1
