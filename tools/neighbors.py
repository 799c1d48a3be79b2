"""Build the retrieval database for `retrieval.path`, or show a chunk beside its neighbours.

Run it again after a kill, and it goes on where it stopped.
"""

import argparse
import re
from functools import partial
from pathlib import Path

from shardwright.arguments import positive
from shardwright.conf.schema import DataConfig
from shardwright.cores import spin_briefly
from shardwright.data.corpus import open_corpus
from shardwright.data.resolve import resolve
from shardwright.data.retrieval.build import Builder, plan_layout
from shardwright.data.retrieval.database import Database
from shardwright.data.retrieval.embedders import DEFAULT_EMBEDDER, LEXICAL
from shardwright.data.storage import absolute, is_url
from shardwright.data.tokenizer import load_tokenizer
from shardwright.errors import UserError, reported
from shardwright.tools.batch import printable
from shardwright.tools.prepare import part


def main() -> None:
    spin_briefly()
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("corpus", nargs="+", metavar="CORPUS", help="the run's data.path; with --show, a database")
    task = parser.add_mutually_exclusive_group(required=True).add_argument
    task("--out", metavar="DIR", help="a new folder on disk")
    task("--show", type=int, metavar="N", help="print chunk N of the training text, counted from 0, and its neighbours")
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
    same = parser.add_argument_group("these must match the run's data section").add_argument
    same("--val-path", nargs="+", metavar="CORPUS")
    same("--val-fraction", type=float, default=DataConfig.val_fraction, metavar="SHARE", help="(default: %(default)s)")
    same("--val-tokens", type=positive(int), default=DataConfig.val_tokens, metavar="N", help="(default: %(default)s)")
    same("--tokenizer", metavar="NAME_OR_PATH", help="the tokenizer for raw text or .bin/.idx files")
    same(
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
    with reported():
        build(args) if args.show is None else show(Database(absolute(args.corpus[0])), args.show)


def build(args: argparse.Namespace) -> None:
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
        dataset, others = resolve(data, None, None, say), []
    except UserError as error:  # which names a run's keys
        flags = re.sub(
            r"\bdata\.(val_\w+|tokenizer|text_field)\b", lambda key: f"--{key[1].replace('_', '-')}", str(error)
        )
        raise UserError(flags) from None
    if args.records:
        paths = [absolute(path) for path in args.records]
        for path in paths:
            if getattr(open_corpus(path), "tokenizer_digest", dataset.tokenizer.digest) != dataset.tokenizer.digest:
                raise UserError(f"{path} has another tokenizer than {args.corpus[0]}. Prepare it with that one.")
        field = DataConfig.text_field if all(map(open_corpus, paths)) else args.text_field
        others = resolve(
            DataConfig(path=paths, val_fraction=0, text_field=field), None, dataset.tokenizer, say
        ).training
    layout = plan_layout(dataset, others, args.chunk_size, args.neighbors, args.embedder)
    Builder(Path(absolute(args.out)), layout, dataset.tokenizer, args.index, say).run(*args.part)


def show(database: Database, chunk: int) -> None:
    m, decoder = database.layout.chunk_size, load_tokenizer(database.location).decoder()
    counts = [source.tokens // m for source in database.layout.training]
    if not 0 <= chunk < sum(counts):
        raise UserError(f"the training text of {database.location} has chunks 0 to {sum(counts) - 1}.")
    number = next(n for n in range(len(counts)) if chunk < sum(counts[: n + 1]))
    source, first = database.layout.training[number], chunk - sum(counts[:number])

    def print_record(heading: str, tokens: list[int]) -> None:
        key, rest = (decoder.decode(each, skip_special_tokens=False) for each in (tokens[:m], tokens[m:]))
        print(printable(f"=== {heading}\n{key}\n--- goes on with\n{rest}\n"))

    print_record(
        f"chunk {chunk} of {source.name}", source.open().read(first * m, min((first + 2) * m, source.tokens)).tolist()
    )
    for place, found in enumerate(database.stored_neighbors(number, first, 1)[0].tolist(), 1):
        if found >= 0:
            print_record(f"neighbour {place}: record {found}", database.record(found)[1].tolist())


if __name__ == "__main__":
    main()
