"""Tokenize text into a corpus for `data.path`. Run it again after a kill, and it goes on where it stopped."""

import argparse
import os
import re
from functools import partial
from pathlib import Path

from shardwright.arguments import add_document_reading, add_ngram, positive, task_entries
from shardwright.data.agreement import SHARD_TOKENS, PrepareSettings
from shardwright.data.documents import DocumentReader
from shardwright.data.inputs import find_files
from shardwright.data.overlap.index import DEFAULT_NGRAM, NgramIndex
from shardwright.data.overlap.texts import TextReader
from shardwright.data.prepare import prepare
from shardwright.data.shards import is_prepared
from shardwright.data.storage import absolute
from shardwright.data.tokenizer import load_tokenizer
from shardwright.data.verify import verify
from shardwright.errors import UserError, reported
from shardwright.store.url_path import path_of
from shardwright.urls import is_url


def part(text: str) -> tuple[int, int]:
    """Parse the I/N of `--part`."""
    match = re.fullmatch(r"(\d+)/(\d+)", text)
    if not match or int(match[1]) >= int(match[2]):
        raise argparse.ArgumentTypeError(f"{text!r} is not I/N with I from 0 to N-1, such as 0/8")
    return int(match[1]), int(match[2])


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add(
        "inputs",
        nargs="+",
        metavar="INPUT",
        help="text files, JSON, CSV, Parquet or WebDataset shards, also .gz or .zst: "
        "a file, folder, glob, brace range or URL",
    )
    add_task = parser.add_mutually_exclusive_group(required=True).add_argument
    add_task("--out", metavar="DIR", help="a new folder, on disk or in a bucket")
    add_task("--check", action="store_true", help="verify the checksums of prepared corpora")
    add_tokenizer_choice = parser.add_mutually_exclusive_group().add_argument
    add_tokenizer_choice(
        "--tokenizer", metavar="NAME_OR_PATH", help="a Hugging Face name, a tokenizer's file or its folder"
    )
    add_tokenizer_choice(
        "--vocab-size",
        type=positive(int),
        default=32768,
        metavar="N",
        help="without --tokenizer, train a BPE of this size (default: 32768)",
    )
    add("--eod-token", metavar="TOKEN", help="the token that ends a document (default: the tokenizer's eos_token)")
    add(
        "--add-tokens", nargs="+", default=[], metavar="TOKEN", help="add these to --tokenizer, as data.add_tokens does"
    )
    add_document_reading(parser)
    add("--exclude-tasks", nargs="+", metavar="TASK", help="drop the documents that have an item of these tasks")
    add(
        "--exclude-text",
        nargs="+",
        default=[],
        metavar="PATH",
        help="drop the documents that share an n-gram with this text, such as that of data.val_path",
    )
    add_ngram(parser)
    add(
        "--part",
        type=part,
        default=(0, 1),
        metavar="I/N",
        help="do only part I of N independent parts, counted from 0",
    )
    add("--workers", type=positive(int), metavar="N", help="tokenizer threads (default: all cores)")
    add(
        "--shard-tokens",
        type=positive(int),
        default=SHARD_TOKENS,
        metavar="N",
        help="tokens in a shard (default: %(default)s)",
    )
    args = parser.parse_args()
    if args.check:
        if args != parser.parse_args(["--check", "--", *args.inputs]):
            parser.error("--check takes no other option")
    elif (args.eod_token or args.add_tokens) and not args.tokenizer:
        parser.error("--eod-token and --add-tokens need --tokenizer")
    elif args.ngram and not (args.exclude_tasks or args.exclude_text):
        parser.error("--ngram needs --exclude-tasks or --exclude-text")
    return args


def main() -> None:
    args = parse_arguments()
    with reported():
        run(args)


def run(args: argparse.Namespace) -> None:
    """Check the corpora, or prepare the part that the arguments name."""
    say = partial(print, flush=True)
    if args.check:
        for location in args.inputs:
            verify(absolute(location), say)
        return
    for location in args.inputs:
        if not is_url(location) and is_prepared(location) and any(Path(location).glob("*.index.npy")):
            raise UserError(f"{location} is a prepared corpus already. Train on it with data.path={location}")
    if args.workers:
        os.environ["RAYON_NUM_THREADS"] = str(args.workers)
    out = path_of(args.out)
    number, parts = args.part
    files = find_files(args.inputs, out, say)
    tokenizer = load_tokenizer(args.tokenizer, args.eod_token).with_tokens(args.add_tokens) if args.tokenizer else None
    reader = DocumentReader(args.text_field, args.format, args.skip_bad, args.separator)
    references = TextReader(reader, tokenizer, say).references(task_entries(args.exclude_tasks), args.exclude_text)
    excluded = NgramIndex(references, args.ngram or DEFAULT_NGRAM) if references else None
    settings = PrepareSettings(reader, parts, args.shard_tokens, excluded)
    prepare(files, out, tokenizer or args.vocab_size, settings, number, say)


if __name__ == "__main__":
    main()
