"""One long text, tables, JSON arrays and downloaded folders."""

import csv
import io
import json
import lzma
from pathlib import Path

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from shardwright.data import tabular
from shardwright.data import text as plain
from shardwright.data.documents import DocumentReader
from shardwright.data.inputs import find_files
from shardwright.data.records import DocumentPiece, Unusable
from shardwright.data.tokenizer import load_tokenizer
from shardwright.tools import convert
from tests.data.support import documents_of, json_lines, texts_of, with_start_token, write_indexed
from tests.data.test_documents import BOM, DOCUMENTS, OUT, tar, write
from tests.support import column, make_documents

POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'a' * 64}\nsize 123456\n"
BOOK = "\n".join(make_documents(60))


def test_one_text_file_trains_with_a_stretch_of_it_held_out(train):
    Path("input.txt").write_text(BOOK)
    out = train("run", "data.path=input.txt").out
    assert "tokens of input.txt" in out
    assert column("run", "val_loss")[-1] > 0


def metaspace(folder):
    """As Llama 2's, it puts a space before any text."""
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(unk_token="<unk>"))
    backend.normalizer = tokenizers.normalizers.Prepend(" ")
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="never")
    backend.train_from_iterator([BOOK], tokenizers.trainers.BpeTrainer(vocab_size=90, special_tokens=["<unk>", "</s>"]))
    backend.save(f"{folder}/tokenizer.json")
    return folder


@pytest.mark.parametrize("kind", ["bytes", "start", "metaspace"])
def test_a_long_file_is_streamed_and_has_the_tokens_of_the_whole(prepare, tokenizer, monkeypatch, kind):
    monkeypatch.setattr(plain, "PIECE", 200)
    folder = {"bytes": tokenizer, "start": with_start_token(tokenizer, "own"), "metaspace": metaspace(Path.cwd())}[kind]
    write({"a.txt": BOM + BOOK.replace("\n", "\r\n").encode(), "b.txt": b"next"})
    prepare("in", "--tokenizer", folder)
    whole = load_tokenizer(str(folder))
    assert documents_of(OUT) == [[*whole.encode_prompt(document), whole.end_id] for document in (BOOK, "next")]


def test_a_text_without_end_is_cut_into_documents_and_loses_nothing(prepare, monkeypatch):
    monkeypatch.setattr(plain, "PIECE", 50)
    monkeypatch.setattr(plain, "MOST_PIECES", 3)
    write({"a.txt": ("速度" * 500).encode()})
    prepare("in")
    assert "".join(texts_of(OUT)) == "速度" * 500
    assert len(texts_of(OUT)) == 7


def test_a_fault_in_a_long_document_costs_that_one(prepare, monkeypatch):
    monkeypatch.setattr(plain, "PIECE", 50)
    write({"a.txt": b"first\n<|endoftext|>\n" + b"a b\n" * 99 + b"\xe9" + b"a b\n" * 99 + b"<|endoftext|>\nlast"})
    assert "from line 3 is not UTF-8 text. The first fault is in line 100 " in prepare("in", ok=False).err
    assert "3 in = 2 kept + 1 dropped" in prepare("in", "--skip-bad").out
    assert texts_of(OUT) == ["first\n", "last"]


@pytest.mark.parametrize(
    ("content", "flags", "expected"),
    [
        ("a\n<|endoftext|>\nb <|endoftext|> c\n <|endoftext|> \n", [], ["a\n", "b <|endoftext|> c\n"]),
        ("a\r\n<|endoftext|>\r\nb\r\n<|endoftext|>", [], ["a\n", "b\n"]),
        ("a\nb\n\nc\n", ["--separator", r"\n\n"], ["a\nb", "c\n"]),
        ("a\n=.=\nb=.=c=x=", ["--separator", "=.="], ["a\n", "b", "c=x="]),
    ],
)
def test_separators_split_a_text_file(prepare, content, flags, expected):
    write({"a.txt": content.encode()})
    assert "+ 0 dropped" in prepare("in", *flags).out
    assert texts_of(OUT) == expected


@given(st.lists(st.text("ab \n", min_size=1).filter(str.strip), min_size=1, max_size=5), st.integers(20, 40))
def test_where_a_read_ends_changes_no_document(documents, piece):
    documents = [document * 9 + "\n" for document in documents]
    stream, found = io.BytesIO("<|endoftext|>\n".join(documents).encode()), [""]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(plain, "PIECE", piece)
        for record in plain.read_text(stream, plain.separators(["<|endoftext|>"], None)):
            found[-1] += record
            found += [""] * (not isinstance(record, DocumentPiece))
    assert found == [*documents, ""]


def test_a_separator_without_a_text_file_is_refused(prepare, text):
    assert "--separator splits plain text" in prepare(text, "--separator", "x", ok=False).err


@pytest.mark.parametrize(("name", "delimiter"), [("a.csv", ","), ("a.TSV", "\t")])
def test_a_table_has_a_document_in_each_row(prepare, name, delimiter):
    documents, file = [*DOCUMENTS, 'a "quote", and\ta tab', "long " * 40_000], io.StringIO()
    csv.writer(file, delimiter=delimiter).writerows([("text", "id"), (), *((document, 1) for document in documents)])
    write({name: BOM + file.getvalue().encode()})
    prepare("in")
    assert texts_of(OUT) == documents


@pytest.mark.parametrize("delimiter", ",;\t|")
@pytest.mark.parametrize(
    "titles",
    [
        [],
        [["Text"]],
        [["Exported May 3", " 2024"]],
        [["a", "b", "c"], []],
        [["Our corpus", ""], ["", ""], []],
        [["sep=;"]],
    ],
    ids=str,
)
def test_a_table_as_spreadsheets_save_it_has_the_same_documents(tmp_path, delimiter, titles):
    documents = ["text", "a;b,c\td|e", *DOCUMENTS]
    with (tmp_path / "a.csv").open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file, delimiter=delimiter).writerows([*titles, ["ID", "TEXT"], *enumerate(documents)])
    assert [record for record, _ in DocumentReader().read(*find_files([str(tmp_path)]))] == documents


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"id;body\n1;a\n", "its columns are ['id', 'body']"),
        (b"id,kind,body\n1,text,a\n2,code,b\n", "its columns are ['id', 'kind', 'body']"),
        (b"body\na\ntext\nb\n", "its columns are ['body']"),
        (b"text,text\na,b\n", "several columns named 'text'"),
        (b"Text,TEXT\na,b\n", "its columns are ['Text', 'TEXT']"),
        (b"A title\n\nid,text\n1,a,b\n", "line 4 is not a row of 2 column(s)"),
        (b"id,text\n1,a,b\n", "line 2 is not a row of 2 column(s)"),
        (b'id,text\n1,"a\n2,b\n', "unexpected end of data"),
        ("id,text\n1,a\n".encode("utf-16"), "Save it as UTF-8"),
    ],
)
def test_a_table_that_is_ambiguous_is_named(prepare, content, message):
    write({"a.csv": content})
    assert message in prepare("in", ok=False).err


@pytest.mark.parametrize("indent", [None, 2])
def test_a_json_array_is_streamed(prepare, monkeypatch, indent):
    monkeypatch.setattr(tabular, "_CHARACTERS_AT_ONCE", 7)
    array = json.dumps([{"tags": ["]", ","], "text": document} for document in DOCUMENTS], indent=indent)
    write({"a.json": BOM + f"\r\n{array}\n".encode(), "b.json": b"[ ]"})
    prepare("in")
    assert texts_of(OUT) == DOCUMENTS


def test_an_arrays_item_that_is_no_object_is_named():
    (record,) = tabular.read_json(io.BytesIO(b'["a"]'))
    assert isinstance(record, Unusable)
    assert record[:2] == ("not a JSON object", "item 1")


def test_a_compressed_tar_is_known_without_its_suffix(prepare):
    write(
        {
            "subset00-1_data.xz": lzma.compress(
                tar((f"{n:07}-ab12.txt", document) for n, document in enumerate(DOCUMENTS))
            )
        }
    )
    prepare("in")
    assert texts_of(OUT) == DOCUMENTS


def test_half_an_emoji_becomes_a_replacement_character_and_is_counted(prepare):
    write({"a.jsonl": rb'{"text": "cut \ud83d here"}' b"\n" rb'{"text": "\udc9d and whole \ud83d\ude42"}'})
    assert "Mended: 2 document(s)" in prepare("in").out
    assert texts_of(OUT) == ["cut \ufffd here", "\ufffd and whole 🙂"]


def test_a_downloaded_datasets_folder_gives_its_data_and_names_the_rest(prepare, train):
    others = {"README.md": b"# card", "LICENSE": b"MIT", "dataset_infos.json": b"{}", "data/load.py": b"pass"}
    write(others | {"data/train.jsonl": json_lines(make_documents(30)).encode()})
    for out in (prepare("in").out, train("run", "data.path=in").out):
        assert "as no data: LICENSE, README.md, data/load.py, dataset_infos.json." in out
    assert texts_of(OUT) == make_documents(30)
    prepare("in/README.md", out="named")
    assert texts_of(Path("named")) == ["# card"]


def test_one_text_file_among_the_records_lets_no_script_in(prepare):
    others = ["CITATION.bib", "README_zh.md", "LICENSE_DATA", "requirements.txt", "data/README.md", "load.py"]
    write(dict.fromkeys(others, b"no") | {"x.txt": b"yes", "y.md": b"too", "a.jsonl": json_lines(["kept"]).encode()})
    prepare("in")
    assert texts_of(OUT) == ["kept", "yes", "too"]


def test_a_tsv_whose_quotes_may_be_text_is_asked_about(prepare):
    texts = ['"An open quote', "second row", 'third is 5"']
    write({"a.tsv": ("id\ttext\n" + "".join(f"{n}\t{text}\n" for n, text in enumerate(texts))).encode()})
    assert "--format plain-tsv" in prepare("in", ok=False, out="refused").err
    prepare("in", "--format", "plain-tsv")
    assert texts_of(OUT) == texts
    prepare("in", "--format", "tsv", out="quoted")
    assert texts_of(Path("quoted")) == ["An open quote\n1\tsecond row\n2\tthird is 5"]


def test_a_folder_of_source_files_keeps_all_but_its_own_readme(prepare):
    write({"README.md": b"top", "a/README.md": b"inner", "a/b.py": b"pass  # a long line", "c.csv": b"text\nrow"})
    prepare("in")
    assert texts_of(OUT) == ["inner", "pass  # a long line", "row"]


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl.gz", "a.parquet"])
def test_a_git_lfs_pointer_is_no_text(prepare, name):
    write({name: POINTER.encode(), "b.txt": b"good"})
    assert f"{name} is a Git LFS pointer" in prepare("in", "--skip-bad", ok=False).err
    assert not OUT.exists()


def test_a_git_lfs_pointer_is_named_in_place_of_any_other_file(prepare, train, call, text):
    prepare(text)
    write_indexed("pair", [[document] for document in documents_of(OUT)])
    train("run", "train.steps=1", "data.path=out")
    saved = "run/checkpoints/step_00000001"
    uses = {
        "out/tokenizer.json": lambda: train("new", "data.path=out", ok=False),
        "out/00000-00000.tar": lambda: train("new", "data.path=out", ok=False),
        "out/00000-00000.index.npy": lambda: train("new", "data.path=out", ok=False),
        "pair.bin": lambda: train("new", "data.path=pair", "data.tokenizer=out", ok=False),
        f"{saved}/__0_0.distcp": lambda: call(convert.main, "run", "hf", "--to", "hf"),
        f"{saved}/checkpoint.json": lambda: train("new", "init_from=run", ok=False),
    }
    for name, use in uses.items():
        content = Path(name).read_bytes()
        Path(name).write_text(POINTER)
        assert f"{name} is a Git LFS pointer" in use().err
        Path(name).write_bytes(content)
