import math

import pytest
import torch

from shardwright import progress
from shardwright.convert.tensors import LazyTensor, byte_chunks, cast, with_progress
from shardwright.errors import UserError
from tests.convert.support import assert_same, lazily, loaded


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("values", [[1, 65536], [-65536, 1], [math.nan, 65536]])
def test_an_overflow_is_refused_by_name(values, dtype):
    with pytest.raises(UserError, match=r"w holds -?65536, which overflows float16"):
        cast("w", torch.tensor(values, dtype=dtype), torch.float16)


def test_what_rounds_to_the_largest_value_or_was_infinite_before_is_kept():
    assert cast("w", torch.tensor([65519, -math.inf]), torch.float16).tolist() == [65504, -math.inf]


def test_every_float16_becomes_the_bfloat16_of_a_direct_cast_and_back():
    values = torch.arange(0x7B80, dtype=torch.int16).view(torch.float16)
    assert_same(cast("w", values, torch.bfloat16), values.bfloat16())
    assert_same(cast("w", values.bfloat16(), torch.float16), values.bfloat16().half())


def test_chunks_join_to_the_cast_tensor():
    tensor = torch.randn(700, 500, generator=torch.Generator().manual_seed(0)).T
    chunks = list(byte_chunks("w", lazily({"w": tensor})["w"], torch.float16))
    assert len(chunks) > 1
    assert b"".join(chunks) == tensor.numpy().astype("<f2").tobytes()


def test_a_tensor_that_differs_from_its_declaration_is_not_written():
    with pytest.raises(RuntimeError, match="w was declared"):
        list(byte_chunks("w", LazyTensor((2, 3), torch.float32, lambda: torch.zeros(3, 2)), None))


def test_progress_counts_bytes(monkeypatch, capsys):
    monkeypatch.setattr(progress, "SECONDS_BETWEEN_LINES", 0)
    tensors = {"a": torch.ones(3), "b": torch.ones(1)}
    with with_progress(lazily(tensors)) as shown:
        assert_same(loaded(shown), tensors)
    assert [line.split()[:2] for line in capsys.readouterr().out.splitlines()] == [["0%", "a"], ["75%", "b"]]
