import torch

from shardwright.convert.tensors import LazyTensor


def lazily(tensors):
    return {name: LazyTensor(tuple(tensor.shape), tensor.dtype, tensor.detach) for name, tensor in tensors.items()}


def loaded(tensors):
    result = {name: lazy.load() for name, lazy in tensors.items()}
    assert [(t.shape, t.dtype) for t in result.values()] == [(lazy.shape, lazy.dtype) for lazy in tensors.values()]
    return result


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def assorted():
    """Odd sizes, strides and types."""
    values = torch.randn(6, 10, generator=torch.Generator().manual_seed(0))
    return {
        "mask": values[0, :3] > 0,
        "half": values[1, :5].half(),
        "transposed": values.T,
        "column": values[:1, 3],
        "brain": values.bfloat16(),
        "scalar": torch.tensor(7),
        "empty": torch.zeros(0, 4),
        "größe": values.double(),
    }


def cut(path, count):
    path.write_bytes(path.read_bytes()[:-count])
