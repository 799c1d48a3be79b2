"""Every input format, as users really save it."""

import gzip
import io
import json
import sys
import tarfile
from pathlib import Path

import pyarrow as pa
import pytest
from backports import zstd
from pyarrow import parquet

from shardwright.data import documents
from tests.data.support import contents, json_lines, texts_of
from tests.support import make_documents

DOCUMENTS = [*make_documents(11), "two\nlines\u2028and\x0cmore, with <|endoftext|> in the middle\n"]
LINES, BOM, OUT = json_lines(DOCUMENTS).encode(), b"\xef\xbb\xbf", Path("out")


def tar(members):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for name, text in members:
            member = tarfile.TarInfo(name)
            member.size = len(text.encode())
            archive.addfile(member, io.BytesIO(text.encode()))
    return buffer.getvalue()


def table(**columns):
    buffer = io.BytesIO()
    parquet.write_table(pa.table(columns), buffer, row_group_size=5)
    return buffer.getvalue()


def write(files):
    for name, content in files.items():
        Path("in", name).parent.mkdir(parents=True, exist_ok=True)
        Path("in", name).write_bytes(content)


NUMBERED = [(f"{n:02}", text) for n, text in enumerate(DOCUMENTS)]
TEXT_TAR = tar((f"{n}.txt", text) for n, text in NUMBERED)
FORMS = {
    "folder": {f"{n[0]}/{n}.md": text.encode() for n, text in NUMBERED} | {".git/x": b"\0", ".DS_Store": b"\0"},
    "folder from Windows": {f"{n}.TXT": BOM + text.replace("\n", "\r\n").encode() for n, text in NUMBERED},
    "compressed text": {f"{n}.txt.gz": gzip.compress(text.encode()) for n, text in NUMBERED},
    "lines from Windows": {"A.JSONL": BOM + LINES.replace(b"\n", b"\r\n\r\n \r\n")},
    "lines joined from marked files": {"a.ndjson": BOM + LINES.replace(b"\n", b"\n" + BOM)},
    "lines without a last newline": {"a.json": LINES[:-1]},
    "gzip": {"a.json.GZ": gzip.compress(LINES)},
    "zstd in two frames": {"a.jsonl.zst": zstd.compress(LINES[:99]) + zstd.compress(LINES[99:])},
    "parquet": {"a.parquet": table(id=range(12), text=DOCUMENTS)},
    "webdataset of text": {"a.tar": TEXT_TAR},
    "webdataset of json": {"a.tgz": gzip.compress(tar((f"{n}.json", json.dumps({"text": t})) for n, t in NUMBERED))},
    "webdataset with metadata": {
        "a.tar": tar(member for n, t in NUMBERED for member in [(f"{n}.meta.json", "{}"), (f"{n}.txt", t)])
    },
    "webdataset with dots in keys": {"a.tar": tar((f"v1.0/2401.{n}.txt", text) for n, text in NUMBERED)},
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_corpus(prepare, form):
    write(FORMS[form])
    Path("clean.jsonl").write_bytes(LINES)
    prepare("in", "--vocab-size", 300)
    prepare("clean.jsonl", "--vocab-size", 300, out="clean")
    assert texts_of(OUT) == DOCUMENTS
    assert contents(OUT) == contents(Path("clean"))


@pytest.mark.parametrize(
    ("inputs", "expected"),
    [
        (["in/{02..04}.txt"], [2, 3, 4]),
        (["in/1*.txt", "in/00.txt"], [10, 11, 0]),
        (["**/0[78].txt"], [7, 8]),
        (["in/odd [1] {2}.text"], [5]),
    ],
)
def test_inputs_are_paths_globs_or_brace_ranges(prepare, inputs, expected):
    write({f"{n}.txt": text.encode() for n, text in NUMBERED} | {"odd [1] {2}.text": DOCUMENTS[5].encode()})
    prepare(*inputs)
    assert texts_of(OUT) == [DOCUMENTS[n] for n in expected]


def test_a_gap_in_a_range_is_an_error(prepare):
    write({"0.txt": b"a", "2.txt": b"c"})
    assert "no file at in/1.txt" in prepare("in/{0..2}.txt", ok=False).err


def test_the_text_field_can_be_chosen(prepare):
    write({"a.jsonl": json_lines(["one"], "body").encode(), "b.parquet": table(body=["two"])})
    assert "its fields are ['id', 'body']" in prepare("in", ok=False).err
    prepare("in", "--text-field", "body")
    assert texts_of(OUT) == ["one", "two"]


BAD = [
    ("a.jsonl", b'{"text": "a"}\n\n{"text": \n', "line 3 is not a JSON object"),
    ("a.jsonl", b'{"text": null}\n', "line 1 is without text"),
    ("a.jsonl", b'{"text": "caf\xe9"}\n', "line 1 is not UTF-8"),
    ("a.jsonl", b'{"text": "\\ud800"}\n', "line 1 is not UTF-8"),
    ("a.jsonl", '{"text": "a"}'.encode("utf-16"), "line 1 is not UTF-8"),
    ("a.jsonl", json_lines(["a" * 5000]).encode(), "line 1 is longer than"),
    ("a.json", b'[{"text": "a"}]', "Each line must be one object"),
    ("a.txt", "café".encode("cp1252"), "a.txt is not UTF-8"),
    ("a.txt", "plain".encode("utf-16-le"), "a.txt is not UTF-8"),
    ("a.txt", "速".encode() * 1000, "a.txt is longer than"),
    ("a.parquet", table(text=["a", None]), "row 2 is without text"),
    ("a.tar", tar([("x.jpg", "picture")]), "sample x is without text"),
]


@pytest.mark.parametrize(("name", "content", "message"), BAD, ids=[case[2] for case in BAD])
def test_a_bad_document_is_named_or_dropped_and_counted(prepare, monkeypatch, name, content, message):
    monkeypatch.setattr(documents, "LONGEST_DOCUMENT", 1000)
    write({name: content, "z.txt": b"good"})
    assert message in prepare("in", ok=False).err
    assert "kept + 1 dropped" in prepare("in", "--skip-bad").out
    assert texts_of(OUT)[-1] == "good"


CUT = [
    ("a.jsonl.gz", gzip.compress(LINES)[:-20]),
    ("a.jsonl.zst", zstd.compress(LINES)[:-20]),
    ("a.jsonl.gz", LINES),
    ("a.parquet", table(text=DOCUMENTS)[:-20]),
    *(("a.tar", tar((f"{n}.txt", "text") for n in range(3))[:size]) for size in (1024, 1100, 1538)),
    ("a.tar", TEXT_TAR + TEXT_TAR),
]


@pytest.mark.parametrize(("name", "content"), CUT, ids=[case[0] for case in CUT])
def test_a_damaged_file_is_never_taken_for_a_shorter_one(prepare, name, content):
    write({name: content})
    assert f"{name} as" in prepare("in", "--skip-bad", ok=False).err
    assert not (OUT / "manifest.json").exists()


def test_empty_documents_are_dropped_and_counted(prepare):
    write({"a.jsonl": json_lines(["", "a", " \n", "b c"]).encode(), "b.txt": b""})
    out = prepare("in").out
    assert "5 in = 2 kept + 3 dropped\n  3 empty; the first is" in out
    assert texts_of(OUT) == ["a", "b c"]
    assert "no document with text" in prepare("in/b.txt", out="none", ok=False).err


def test_a_missing_extra_is_named(prepare, monkeypatch):
    write(FORMS["parquet"])
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    assert "needs the `parquet` extra" in prepare("in", ok=False).err
