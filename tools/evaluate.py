"""Print a model's loss, perplexity and bits per byte on a corpus. Each token is counted once."""

import argparse
import json
import sys
from contextlib import redirect_stdout
from typing import TYPE_CHECKING

from shardwright.arguments import add_model, add_precision, add_retrieval, positive
from shardwright.cores import spin_briefly
from shardwright.errors import UserError, reported

if TYPE_CHECKING:
    from shardwright.inference.evaluation import Scores
    from shardwright.inference.overlap import Row


def main() -> None:
    spin_briefly()
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add_model(parser)
    add("--data", nargs="+", default=[], metavar="PATH", help="text or corpora (default: the run's validation data)")
    add(
        "--text-field",
        default="text",
        metavar="NAME",
        help="the field that holds the text in --data (default: %(default)s)",
    )
    add("--seq-length", type=positive(int), metavar="N", help="the sequence length (default: as in training)")
    add_precision(parser)
    add("--json", action="store_true", help="print one JSON object")
    add_retrieval(parser)("--baseline", metavar="CHECKPOINT", help="a transformer to score on the same chunks")
    args = parser.parse_args()
    if args.text_field != "text" and not args.data:
        parser.error("--text-field needs --data")
    with reported(""), redirect_stdout(sys.stderr):  # progress is no part of the result
        scores, rows, length = run(args)
    if args.json:
        print(json.dumps(scores._asdict() | ({"by_overlap": [row._asdict() for row in rows]} if rows else {})))
        return
    print(f"Loss           {scores.loss:.4f}")
    print(f"Perplexity     {scores.perplexity:,.2f}")
    print(f"Bits per byte  {scores.bits_per_byte:.4f}")
    print(f"Tokens         {scores.tokens:,}, in windows of {length:,}")
    if rows:
        names = "".join(f"{name.replace('_', ' '):>15}" for name in rows[0].bits_per_byte)
        print(f"\nBits per byte of the chunks with\noverlap up to     chunks{names}")
    for row in rows:
        values = "".join(f"{'-' if bits is None else f'{bits:.4f}':>15}" for bits in row.bits_per_byte.values())
        print(f"{row.overlap:<13g}{row.chunks:11,}{values}")


def run(args: argparse.Namespace) -> tuple["Scores", list["Row"], int]:
    from shardwright.convert.load import best_device, load_model
    from shardwright.convert.source import open_model
    from shardwright.inference.evaluation import choose_length, choose_sources, evaluate
    from shardwright.inference.overlap import BASELINE, OFF, ON, evaluate_by_overlap
    from shardwright.inference.retrieval import open_retriever

    stored, device = open_model(args.model), best_device()
    length, sources = choose_length(stored, args.seq_length), choose_sources(stored, args.data, args.text_field)
    if len(sources) > 1 and not args.data:
        print("Each token counts alike here, while the run's val_loss weighs its sources.")
    retriever, baseline = (
        open_retriever(stored, args.database, args.neighbors),
        args.baseline and open_model(args.baseline),
    )
    if baseline and not (
        retriever and baseline.model.arch != "retro" and baseline.tokenizer.digest == stored.tokenizer.digest
    ):
        raise UserError("--baseline compares a retrieval model with a transformer, and both need one tokenizer.")
    module = load_model(stored, device, args.precision)
    if retriever is None:
        return evaluate(module, sources, stored.tokenizer, length, device), [], length
    modules = {ON: module, OFF: module} | ({BASELINE: load_model(baseline, device, args.precision)} if baseline else {})
    return *evaluate_by_overlap(modules, retriever, sources, stored.tokenizer, length, device), length


if __name__ == "__main__":
    main()
