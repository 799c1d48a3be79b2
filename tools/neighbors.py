"""Build the retrieval database for `retrieval.path`, or show a chunk beside its neighbours.

Run it again after a kill, and it goes on where it stopped.
"""

import argparse
import re
from bisect import bisect_right
from collections.abc import Callable
from functools import partial
from itertools import accumulate
from pathlib import Path

from shardwright.arguments import positive
from shardwright.conf.schema import DataConfig
from shardwright.cores import spin_briefly
from shardwright.data.corpus import open_corpus
from shardwright.data.dataset import Source
from shardwright.data.resolve import resolve
from shardwright.data.retrieval.build import DatabaseBuilder, plan_layout
from shardwright.data.retrieval.database import Database
from shardwright.data.retrieval.embedders import DEFAULT_EMBEDDER, LEXICAL
from shardwright.data.shards import ShardedCorpus
from shardwright.data.storage import absolute
from shardwright.data.tokenizer import Tokenizer, load_tokenizer
from shardwright.errors import UserError, reported
from shardwright.tools.batch import printable
from shardwright.tools.prepare import part
from shardwright.urls import is_url


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("corpus", nargs="+", metavar="CORPUS", help="the run's data.path; with --show, a database")
    add_task = parser.add_mutually_exclusive_group(required=True).add_argument
    add_task("--out", metavar="DIR", help="a new folder on disk")
    add_task(
        "--show", type=int, metavar="N", help="print chunk N of the training text, counted from 0, and its neighbours"
    )
    add(
        "--records",
        nargs="+",
        default=[],
        metavar="CORPUS",
        help="the corpora to retrieve from (default: the training text; name it too, to have both)",
    )
    add("--chunk-size", type=positive(int), default=64, metavar="M", help="the run's model.chunk_size (default: 64)")
    add(
        "--neighbors",
        type=positive(int),
        default=2,
        metavar="K",
        help="neighbours to store for each chunk (default: 2)",
    )
    add(
        "--embedder",
        default=DEFAULT_EMBEDDER,
        metavar="NAME",
        help=f"a Hugging Face encoder, or {LEXICAL} (default: %(default)s)",
    )
    add("--index", metavar="FACTORY", help="a FAISS factory string (default: exact when small, else IVF-PQ)")
    add(
        "--part",
        type=part,
        default=(0, 1),
        metavar="I/N",
        help="do only part I of N, counted from 0; run each part twice",
    )
    add_data_option = parser.add_argument_group("these must match the run's data section").add_argument
    add_data_option("--val-path", nargs="+", metavar="CORPUS")
    add_data_option(
        "--val-fraction", type=float, default=DataConfig.val_fraction, metavar="SHARE", help="(default: %(default)s)"
    )
    add_data_option(
        "--val-tokens", type=positive(int), default=DataConfig.val_tokens, metavar="N", help="(default: %(default)s)"
    )
    add_data_option("--tokenizer", metavar="NAME_OR_PATH", help="the tokenizer for raw text or .bin/.idx files")
    add_data_option(
        "--text-field",
        default=DataConfig.text_field,
        metavar="NAME",
        help="the field that holds raw text (default: %(default)s)",
    )
    args = parser.parse_args()
    if args.show is not None and args != parser.parse_args([f"--show={args.show}", "--", args.corpus[0]]):
        parser.error("--show takes one database, and no other option")
    if args.out and is_url(args.out):
        parser.error("--out must be a folder on disk; upload it afterwards")
    if not 0 <= args.val_fraction < 1:
        parser.error("--val-fraction must be at least 0 and below 1")
    return args


def main() -> None:
    spin_briefly()
    args = parse_arguments()
    with reported():
        if args.show is None:
            build(args)
        else:
            show(Database(absolute(args.corpus[0])), args.show)


def build(args: argparse.Namespace) -> None:
    """Build the database, or the part of it that the arguments name."""
    say = partial(print, flush=True)
    data = DataConfig(
        path=[absolute(path) for path in args.corpus],
        val_path=args.val_path and [absolute(path) for path in args.val_path],
        val_fraction=args.val_fraction,
        val_tokens=args.val_tokens,
        tokenizer=args.tokenizer,
        text_field=args.text_field,
    )
    try:
        dataset = resolve(data, None, None, say)
    except UserError as error:
        raise UserError(_with_flags(str(error))) from None
    record_sources = _record_sources(args, dataset.tokenizer, say) if args.records else []
    layout = plan_layout(dataset, record_sources, args.chunk_size, args.neighbors, args.embedder)
    DatabaseBuilder(Path(absolute(args.out)), layout, dataset.tokenizer, args.index, say).run(*args.part)


def _with_flags(message: str) -> str:
    """Replace the config keys in a message with this command's flags."""
    return re.sub(r"\bdata\.(val_\w+|tokenizer|text_field)\b", lambda key: f"--{key[1].replace('_', '-')}", message)


def _record_sources(args: argparse.Namespace, tokenizer: Tokenizer, say: Callable[[str], None]) -> list[Source]:
    """Return the whole corpora of `--records`."""
    paths = [absolute(path) for path in args.records]
    has_raw_text = False
    for path in paths:
        corpus = open_corpus(path)
        if corpus is None:
            has_raw_text = True
        elif isinstance(corpus, ShardedCorpus) and corpus.tokenizer_digest != tokenizer.digest:
            raise UserError(f"{path} has another tokenizer than {args.corpus[0]}. Prepare it with that one.")
    text_field = args.text_field if has_raw_text else DataConfig.text_field
    return resolve(DataConfig(path=paths, val_fraction=0, text_field=text_field), None, tokenizer, say).training


def show(database: Database, chunk: int) -> None:
    """Print a chunk of the training text and its stored neighbours. Chunks are counted through all the sources."""
    chunk_size = database.layout.chunk_size
    decode = partial(load_tokenizer(database.location).decoder().decode, skip_special_tokens=False)
    *first_chunks, total = accumulate((source.tokens // chunk_size for source in database.layout.training), initial=0)
    if not 0 <= chunk < total:
        raise UserError(f"the training text of {database.location} has chunks 0 to {total - 1}.")
    number = bisect_right(first_chunks, chunk) - 1
    source = database.layout.training[number]
    within_source = chunk - first_chunks[number]

    def print_record(heading: str, tokens: list[int]) -> None:
        key = decode(tokens[:chunk_size])
        continuation = decode(tokens[chunk_size:])
        print(printable(f"=== {heading}\n{key}\n--- goes on with\n{continuation}\n"))

    start = within_source * chunk_size
    tokens = source.open().read(start, min(start + 2 * chunk_size, source.tokens))
    print_record(f"chunk {chunk} of {source.name}", tokens.tolist())
    (records,) = database.stored_neighbors(number, within_source, 1).tolist()
    for rank, record in enumerate(records, 1):
        if record >= 0:
            _, tokens = database.record(record)
            print_record(f"neighbour {rank}: record {record}", tokens.tolist())


if __name__ == "__main__":
    main()
