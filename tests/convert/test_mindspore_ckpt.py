from pathlib import Path

import pytest
import torch

from shardwright.convert import mindspore_ckpt
from shardwright.convert.mindspore_ckpt import read_ckpt, write_ckpt
from shardwright.errors import UserError
from tests.convert.support import assert_same, assorted, lazily, loaded

W = {"w": torch.tensor([1, 2], dtype=torch.float16)}
ENTRY = bytes.fromhex("0a16 0a0177 1211 0802 1207") + b"Float16" + bytes.fromhex("1a04 003c0040")
TRAILER = b"crc_num" + bytes.fromhex("000000000000c25c8fb7")
FIRST_SLICE = bytes.fromhex("0a15 0a0177 1210 0802 1207") + b"Float16" + bytes.fromhex("1a03 003c00")
LAST_SLICE = bytes.fromhex("0a13 0a0177 120e 0802 1207") + b"Float16" + bytes.fromhex("1a01 40")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.ckpt"


@pytest.mark.parametrize(("limit", "content"), [(5, ENTRY), (4, ENTRY), (3, FIRST_SLICE + LAST_SLICE)])
def test_the_bytes_written(path, monkeypatch, limit, content):
    monkeypatch.setattr(mindspore_ckpt, "SLICE_BYTES", limit)
    write_ckpt(path, lazily(W))
    assert path.read_bytes() == content


@pytest.mark.parametrize("content", [ENTRY, ENTRY + TRAILER, FIRST_SLICE + LAST_SLICE])
def test_the_bytes_read(path, content):
    path.write_bytes(content)
    assert_same(loaded(read_ckpt(path)), W)


@pytest.mark.parametrize("limit", [7, 40, 1000])
def test_slices_and_chunks_need_not_line_up(path, monkeypatch, limit):
    monkeypatch.setattr(mindspore_ckpt, "SLICE_BYTES", limit)
    monkeypatch.setattr("shardwright.convert.tensors.VALUES_AT_ONCE", 4)
    write_ckpt(path, lazily(assorted()))
    assert path.read_bytes().count(b"transposed") == -(-240 // limit)
    assert_same(loaded(read_ckpt(path)), assorted())


def test_a_single_dimension_of_zero_with_data_is_a_scalar(path):
    path.write_bytes(bytes.fromhex("0a14 0a0177 120f 0800 1207") + b"Float16" + bytes.fromhex("1a02 0040"))
    assert_same(loaded(read_ckpt(path)), {"w": W["w"][1]})


def test_data_that_ends_like_a_trailer_is_data(path):
    tensors = {"w": torch.tensor(list(TRAILER), dtype=torch.uint8)}
    write_ckpt(path, lazily(tensors))
    assert_same(loaded(read_ckpt(path)), tensors)


def test_a_cut_anywhere_in_a_tensor_or_the_trailer_is_refused(path):
    sliced = FIRST_SLICE + LAST_SLICE
    for content in [sliced[:n] for n in range(len(sliced))] + [ENTRY + TRAILER[:n] for n in range(1, len(TRAILER))]:
        path.write_bytes(content)
        with pytest.raises(UserError, match=r"model\.ckpt is truncated"):
            read_ckpt(path)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (ENTRY[:-1] + b"\x41" + TRAILER, "checksum does not match"),
        (ENTRY + ENTRY.replace(b"w", b"v") + ENTRY, "holds w twice"),
        (ENTRY + ENTRY, "w has 8 of its 4 bytes"),
        (bytes.fromhex("0a10 0a0177 120b 0802 1204") + b"Int4" + bytes.fromhex("1a01 00"), "w in .* of type Int4"),
        (bytes.fromhex("0a05 0a0177 1a00"), "the tensor of w is missing"),
        (b"PK\x03\x04 a PyTorch file", "not a MindSpore checkpoint"),
    ],
)
def test_refusals(path, content, message):
    path.write_bytes(content)
    with pytest.raises(UserError, match=message):
        read_ckpt(path)


def test_a_full_disk_names_the_file():
    with pytest.raises(OSError, match="No space left on device: '/dev/full'"):
        write_ckpt(Path("/dev/full"), lazily({"w": torch.ones(3)}))
