import os
from pathlib import Path

import numpy as np
import pytest

from shardwright.data.corpus import open_corpus
from shardwright.errors import UserError
from tests.data.support import documents_of, write_indexed
from tests.megatron import IndexedDataset
from tests.support import column

DOCUMENTS = [[[1, 2, 3]], [[4], [5, 6], [7]], [[]], [[8, 9]]]


@pytest.mark.parametrize(("dtype", "top"), [(np.uint8, 255), (np.uint16, 65535), (np.int32, 70000), (np.int64, 70000)])
def test_megatron_cores_reader_agrees(tmp_path, dtype, top):
    write_indexed(tmp_path / "pair", [*DOCUMENTS, [[top, 0]]], dtype)
    theirs = IndexedDataset(str(tmp_path / "pair"))
    bounds = theirs.document_indices.tolist()
    expected = [[t for n in range(bounds[d], bounds[d + 1]) for t in theirs[n].tolist()] for d in range(5)]
    assert expected[1:] == [[4, 5, 6, 7], [], [8, 9], [top, 0]]
    assert [documents_of(tmp_path / name) for name in ("pair", "pair.bin", "pair.idx")] == [expected] * 3


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda: os.truncate("pair.bin", 10), "has 10 bytes, and its index describes 18"),
        (lambda: os.truncate("pair.idx", 60), "cut short"),
        (lambda: Path("pair.bin").unlink(), "pair.bin is missing"),
        (lambda: Path("pair.idx").write_bytes(bytes(99)), "not a Megatron index"),
    ],
)
def test_a_damaged_pair_is_named(call, damage, message):
    write_indexed("pair", DOCUMENTS)
    damage()
    with pytest.raises(UserError, match=message):
        open_corpus("pair")


def test_a_run_on_a_pair_equals_the_run_on_shards(train, prepare, text, tokenizer):
    prepare(text)
    write_indexed("pair", [[document] for document in documents_of("out")], np.int32)
    assert "Set data.tokenizer" in train("bin", "data.path=pair", ok=False).err
    train("bin", "data.path=pair", f"data.tokenizer={tokenizer}")
    train("tar", "data.path=out")
    assert (column("bin"), column("bin", "val_loss")) == (column("tar"), column("tar", "val_loss"))


@pytest.mark.parametrize("stray", [300, -1])
def test_an_id_outside_the_vocabulary_stops_the_run(train, tokenizer, stray):
    write_indexed("pair", [[[1, 2, stray] * 20]] * 9, np.int32)
    error = train("run", "data.path=pair", f"data.tokenizer={tokenizer}", "parallel.tensor=2", ok=False).err
    assert f"holds token {stray}, outside the vocabulary of 300" in error
