"""The tokenizer that we train, and those in other formats against the libraries that they come from."""

import base64
import io
import json
import re
from pathlib import Path

import pytest
import sentencepiece
import tiktoken
from tokenizers import ByteLevelBPETokenizer, Regex, Tokenizer, models, pre_tokenizers, trainers

from shardwright.data.tokenizer import load_tokenizer
from shardwright.data.tokenizer_training import train_tokenizer
from shardwright.errors import UserError
from tests.data.support import texts_of
from tests.support import make_documents

DOCUMENTS = make_documents(60)
MIXED = "It's  the größe of 12345 tokens,\n\n\t速度 🙂 and 42"
LLAMA_3 = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"  # noqa: E501
SPACED_NUMBERS = r" ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+"


def ids_of(location, text=MIXED):
    return load_tokenizer(str(Path(location).absolute())).encoder().encode(text, add_special_tokens=False).ids


def test_a_trained_tokenizer_has_chat_and_reserved_tokens_and_single_digits():
    tokenizer = train_tokenizer([Path(json.__file__).read_text(), "2024 " * 500], 1024)
    backend = tokenizer.decoder()
    reserved = [f"<|reserved_{number}|>" for number in range(4)]
    assert [*map(backend.id_to_token, range(7))] == ["<|endoftext|>", "<|im_start|>", "<|im_end|>", *reserved]
    assert tokenizer.vocab_size == 1024
    assert [token for token in backend.get_vocab() if re.search("[0-9].|.[0-9]", token) and token not in reserved] == []
    assert min(tokenizer.encoder().encode("<|im_end|><|reserved_0|>").ids) >= 7
    assert train_tokenizer(DOCUMENTS, 257).vocab_size == 257


def write_tiktoken(path, pattern):
    """Return tiktoken's own encoding of a BPE that is trained with this pattern."""
    learner = Tokenizer(models.BPE())
    steps = [pre_tokenizers.Split(Regex(pattern), "isolated"), pre_tokenizers.ByteLevel(False, use_regex=False)]
    learner.pre_tokenizer = pre_tokenizers.Sequence(steps)
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    learner.train_from_iterator(DOCUMENTS, trainers.BpeTrainer(vocab_size=330, initial_alphabet=alphabet))
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    byte_of = dict(zip(alphabet, printable + [byte for byte in range(256) if byte not in printable], strict=True))
    ranks = {bytes(map(byte_of.get, token)): rank for token, rank in learner.get_vocab().items()}
    lines = [b"%s %d\r\n" % (base64.b64encode(token), ranks[token]) for token in sorted(ranks, key=ranks.get)]
    Path(path).write_bytes(b"\xef\xbb\xbf" + b"".join(lines))
    return tiktoken.Encoding("test", pat_str=pattern, mergeable_ranks=ranks, special_tokens={})


def test_a_tiktoken_file_gives_tiktokens_ids_or_asks_for_its_pattern(prepare, text):
    Path("llama").mkdir()
    theirs = write_tiktoken("llama/tokenizer.model", LLAMA_3)
    assert ids_of("llama") == ids_of("llama/tokenizer.model") == theirs.encode(MIXED)
    prepare(text, "--tokenizer", "llama")
    assert texts_of(Path("out")) == DOCUMENTS

    theirs = write_tiktoken("old.tiktoken", SPACED_NUMBERS)
    with pytest.raises(UserError, match=r"tiktoken tokenizer: it was made with another split pattern.* pat_str"):
        ids_of("old.tiktoken")
    end = theirs.n_vocab + 2
    settings = {"pat_str": SPACED_NUMBERS, "eos_token": "[EOS]", "added_tokens_decoder": {end: {"content": "[EOS]"}}}
    Path("tokenizer_config.json").write_text(json.dumps(settings))
    assert ids_of("old.tiktoken") == theirs.encode(MIXED)
    assert load_tokenizer("./old.tiktoken").end_id == end


@pytest.mark.parametrize(
    "options",
    [
        {"model_type": "bpe", "byte_fallback": True, "vocab_size": 330, "remove_extra_whitespaces": False},
        {"model_type": "unigram", "vocab_size": 45, "hard_vocab_limit": False},
    ],
    ids=["bpe", "unigram"],
)
def test_a_sentencepiece_model_gives_sentencepieces_ids(options, prepare, text):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(DOCUMENTS), model_writer=model, **options)
    Path("mine.model").write_bytes(model.getvalue())
    theirs = sentencepiece.SentencePieceProcessor("mine.model")
    for sample in (MIXED, *DOCUMENTS[:9]):
        assert ids_of("mine.model", sample) == theirs.encode(sample)
    prepare(text, "--tokenizer", "mine.model")
    assert load_tokenizer("./out").end_id == theirs.eos_id()


def test_a_vocab_json_gives_the_ids_of_gpt_2s_scheme(tmp_path):
    theirs = ByteLevelBPETokenizer()
    theirs.train_from_iterator(DOCUMENTS, 320, special_tokens=["<|endoftext|>"], show_progress=False)
    theirs.save_model(str(tmp_path))
    theirs.save_model(str(tmp_path), "gpt2")  # These are Megatron-LM's names.
    merges = tmp_path / "gpt2-merges.txt"
    merges.write_bytes(b"\xef\xbb\xbf" + merges.read_bytes().replace(b"\n", b"\r\n"))
    assert ids_of(tmp_path) == ids_of(tmp_path / "gpt2-vocab.json") == theirs.encode(MIXED).ids

    # The folder's own code is never run.
    (tmp_path / "mine.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    settings = {"tokenizer_class": "Mine", "auto_map": {"AutoTokenizer": ["mine.Mine", None]}}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    with pytest.raises(UserError, match="custom code"):
        ids_of(tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.model", "AA== 0\nAQ== 1\n", "as a tiktoken tokenizer: it lacks a token for some of the 256 bytes"),
        ("a.model", "not a model", "as a SentencePiece tokenizer"),
        ("vocab.json", '{"a": 0}', "merges.txt beside it"),
    ],
)
def test_a_tokenizer_that_cannot_be_read_is_named_with_its_format(name, content, message, prepare, text):
    Path(name).write_text(content)
    assert message in prepare(text, "--tokenizer", name, ok=False).err
