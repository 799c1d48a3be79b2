"""Corpora and raw text on a web server of our own, on loopback."""

import os
import socket
from pathlib import Path

import pyarrow as pa
import pytest
from pyarrow import parquet

from shardwright.conf.schema import DataConfig
from shardwright.data import storage
from shardwright.data.corpus import open_corpus
from shardwright.data.resolve import resolve
from shardwright.errors import TransientError, UserError
from tests.data.support import contents, documents_of, json_lines, texts_of
from tests.support import column


def test_a_run_over_http_equals_the_run_from_disk_and_fetches_only_its_samples(train, server):
    train("disk", "data.path=out", "parallel.data=2")
    train("web", f"data.path={server.url}/out", "parallel.data=2")
    assert (column("web"), column("web", "val_loss")) == (column("disk"), column("disk", "val_loss"))
    assert max(size for suffix, size in server.sent if suffix == ".tar") <= 2 * 512


def test_raw_text_is_prepared_from_a_url(prepare, server, text):
    Path("a.jsonl").write_bytes(text.read_bytes())
    server.failures, server.failing = 2, ["GET"]
    prepare(f"{server.url}/a.jsonl", "--shard-tokens", 1500, out="fetched")
    assert server.failures == 0
    assert contents(Path("fetched")) == contents(Path("out"))
    assert "no file at" in prepare(f"{server.url}/b.jsonl", out="none", ok=False).err


def test_failures_are_retried_but_not_for_ever(server, monkeypatch):
    corpus = open_corpus(f"{server.url}/out")
    server.failures = 3
    assert corpus.read(0, 4).tolist() == documents_of("out")[0][:4]
    assert server.failures == 0

    monkeypatch.setattr(storage, "RETRY_SECONDS", 1)
    server.failures = 1000
    with pytest.raises(TransientError, match=r"could not read .* for 1 s.*503"):
        corpus.read(0, 4)


def test_a_server_that_refuses_or_ignores_ranges_is_named(server):
    server.serves_ranges = False
    with pytest.raises(UserError, match="ignores range requests"):
        open_corpus(f"{server.url}/out").read(0, 4)
    server.failures, server.failure = 1000, 403
    with pytest.raises(UserError, match=r"cannot reach .*403"):
        open_corpus(f"{server.url}/out")


def test_parquet_is_read_from_a_url(prepare, server):
    parquet.write_table(pa.table({"text": ["one", "two", "three"]}), "a.parquet", row_group_size=2)
    prepare(f"{server.url}/a.parquet", out="fetched")
    assert texts_of(Path("fetched")) == ["one", "two", "three"]


def test_the_cache_notices_a_changed_file_on_a_server(server):
    for time, texts in enumerate([["one", "two"], ["uno", "dos"]]):
        Path("a.jsonl").write_text(json_lines(texts))
        os.utime("a.jsonl", (time + 1, time + 1))
        dataset = resolve(DataConfig(path=f"{server.url}/a.jsonl", cache_dir="cache"), 257, None, print)
        assert texts_of(Path(dataset.training[0].location)) == texts


def test_a_look_up_rides_out_a_passing_fault_and_a_lasting_one_is_no_mistake(server, monkeypatch):
    server.failures = 4
    assert open_corpus(f"{server.url}/out").read(0, 4).tolist() == documents_of("out")[0][:4]
    monkeypatch.setattr(storage, "LOOKUP_SECONDS", 0)
    server.failures = 1000
    with pytest.raises(TransientError, match="503"):
        open_corpus(f"{server.url}/out")


def test_a_stalled_request_is_tried_again(server, monkeypatch):
    monkeypatch.setattr(storage, "STALL_SECONDS", 0.5)
    monkeypatch.setattr(storage, "RETRY_SECONDS", 0.1)  # which the stall outlasts
    server.failures, server.failure = 1, "stall"
    assert storage.read_range(f"{server.url}/out/manifest.json", 0, 9) == Path("out/manifest.json").read_bytes()[:9]
    assert server.failures == 0


def test_a_proxy_is_obeyed(server, monkeypatch):
    """Our server is the proxy, for a port of ours on which nothing listens."""
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("http_proxy", server.url)
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{deaf.getsockname()[1]}/out/manifest.json"
        assert storage.read_file(url) == Path("out/manifest.json").read_bytes()
    assert set(server.requests) == {url}
