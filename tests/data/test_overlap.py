"""`overlap`, and the documents that `prepare` leaves out. The oracle is a set of tuples of words."""

import json
import random
import re
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardwright.data.overlap.index import NgramIndex, Reference
from shardwright.data.overlap.search import OverlapSearch
from shardwright.data.overlap.texts import Document
from shardwright.data.tokenizer import load_tokenizer
from shardwright.tools import overlap
from tests.data.support import contents, json_lines, texts_of, write_indexed

QUIZ = [
    {"context": "Which river runs past the old mill at the foot of the hill where the Größe family lived", "answer": 1},
    {"context": "How many sides has a hexagon?", "answer": 0},
    {"context": "Why do the swallows leave the harbour before the first frost has come to the valley", "answer": 0},
    {"context": "Blue is", "answer": 1},
    {"context": "速度是描述物体运动快慢的物理量吗", "answer": 1},
]
PLANTED = {
    7: "As we said,\nWHICH  RIVER runs past the old\tmill, at the foot of the hill where the GRÖSSE family lived? Yes.",
    20: "Homework: how many\r\nsides has a Hexagon",
    31: "问题\uff1a速度是描述物体运动 快慢的物理量吗\uff1f",
}


def clean_documents(count=40):
    """These have the quiz's words, in other orders."""
    draw, words = random.Random(0), " ".join(item["context"] for item in QUIZ[:4]).split()
    return [" ".join(draw.choices(words, k=draw.randint(1, 300))) for _ in range(count)]


@pytest.fixture
def documents(call):
    Path("quiz.jsonl").write_text("".join(json.dumps(item | {"choices": ["six", "cold"]}) + "\n" for item in QUIZ))
    documents = [PLANTED.get(number, text) for number, text in enumerate(clean_documents())]
    Path("corpus.jsonl").write_text(json_lines(documents))
    Path("clean.jsonl").write_text(json_lines(clean_documents()))
    return documents


def found(call, *arguments):
    result = call(overlap.main, *arguments, "--json")
    assert result.code == 0, result.err
    return json.loads(result.out)


def test_planted_items_are_found_in_any_kind_of_corpus_and_none_in_a_clean_one(documents, call, prepare, tokenizer):
    prepare("corpus.jsonl", "--shard-tokens", 3000)
    encoder = load_tokenizer(str(tokenizer)).encoder()
    write_indexed("pair", [[*encoder.encode(text).ids, 0] for text in documents])
    places = {
        "corpus.jsonl": [f"{Path.cwd()}/corpus.jsonl, record {number + 1}" for number in PLANTED],
        **{name: [f"{name}, document {number}" for number in PLANTED] for name in ("out", "pair")},
    }
    for corpus, wanted in places.items():
        result = found(call, corpus, "--tasks", "quiz.jsonl", "--tokenizer", tokenizer)
        (quiz,) = result["references"]
        assert [item["item"] for item in quiz["found"]] == [f"item {number} of quiz" for number in (1, 2, 5)]
        assert [item["document"] for item in quiz["found"]] == wanted
        assert quiz["found"][1]["text"] == "how many sides has a hexagon"
        assert (result["documents"], result["overlapping_documents"], quiz["too_short"]) == (40, 3, 1)
    assert "quiz: found 0 of 5 items" in call(overlap.main, "clean.jsonl", "--tasks", "quiz.jsonl").out
    assert "--tokenizer" in call(overlap.main, "pair", "--tasks", "quiz.jsonl").err
    assert "no file at" in call(overlap.main, "out", "--text", "nowhere").err


@given(st.lists(st.text("aAb ,\n", max_size=40), min_size=2, max_size=12), st.integers(1, 7))
def test_the_search_is_that_of_sets_of_words(texts, ngram):
    def ngrams(text, length):
        words = re.findall(r"\w+", text.lower())
        return [words[start : start + length] for start in range(len(words) - length + 1)]

    def shares(item, document):
        length = max(min(len(ngrams(item, 1)), ngram), min(5, ngram))
        # Where the words are split counts only at an n-gram's ends.
        return any(
            "".join(ours) == "".join(theirs) for ours in ngrams(item, length) for theirs in ngrams(document, length)
        )

    items, documents = texts[::2], texts[1::2]
    search = OverlapSearch(NgramIndex([Reference("items", [(str(n), [t]) for n, t in enumerate(items)])], ngram))
    list(search.scan(Document(str(number), text, 0) for number, text in enumerate(documents)))
    matches = {
        str(n): [str(m) for m, text in enumerate(documents) if shares(item, text)] for n, item in enumerate(items)
    }
    wanted = {item: places[0] for item, places in matches.items() if places}
    assert {item.item: item.document for item in search.overlaps()[0].found} == wanted
    assert search.overlapping_documents == len({place for places in matches.values() for place in places})


def test_validation_text_is_found_at_every_place_of_a_long_document(call):
    words = [f"w{number}" for number in range(40_000)]
    Path("long.txt").write_text(" ".join(words))
    Path("val.jsonl").write_text(json_lines(" ".join(words[start : start + 13]) for start in range(0, 39_987, 3)))
    result = found(call, "long.txt", "--text", "val.jsonl")
    assert (result["documents"], result["overlapping_documents"]) == (1, 1)
    assert len(result["references"][0]["found"]) == result["references"][0]["items"]
    Path("half.txt").write_text(" ".join(words[:20_006]))
    assert found(call, "half.txt", "--text", "long.txt")["references"][0]["found"][0]["share"] == 19_994 / 39_988


def test_prepare_leaves_those_documents_out_whole(documents, call, prepare):
    long_text = "some filler\n" * 150_000
    Path("long.txt").write_text(long_text + PLANTED[20] + "\n" + long_text + "<|endoftext|>\nthe next document\n")
    Path("val.txt").write_text(documents[3].upper())
    excluding = ["--exclude-tasks", "quiz.jsonl", "--exclude-text", "val.txt", "--shard-tokens", 3000]
    out = prepare("corpus.jsonl", "long.txt", *excluding).out
    assert "5 with text of the excluded tasks or files; the first is" in out
    *kept, last = texts_of(Path("out"))
    assert kept == [text for number, text in enumerate(documents) if number not in (3, *PLANTED)]
    assert last.strip() == "the next document"
    assert found(call, "out", "--tasks", "quiz.jsonl", "--text", "val.txt")["overlapping_documents"] == 0

    before = contents(Path("out"))
    assert "begun with other settings" in prepare("corpus.jsonl", "long.txt", "--shard-tokens", 3000, ok=False).err
    assert contents(Path("out")) == before
