"""A mock of CUDA's driver, on which PyTorch's CUDA build runs without a GPU."""
