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
    from shardwright.inference.overlap import OverlapRow


def parse_arguments() -> argparse.Namespace:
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
    add_retrieval_option = add_retrieval(parser)
    add_retrieval_option("--baseline", metavar="CHECKPOINT", help="a transformer to score on the same chunks")
    args = parser.parse_args()
    if args.text_field != "text" and not args.data:
        parser.error("--text-field needs --data")
    return args


def main() -> None:
    spin_briefly()
    args = parse_arguments()
    with reported(""), redirect_stdout(sys.stderr):  # Progress is no part of the result.
        scores, rows, length = run(args)
    if args.json:
        result = scores._asdict()
        if rows:
            result["by_overlap"] = [row._asdict() for row in rows]
        print(json.dumps(result))
        return
    print(f"Loss           {scores.loss:.4f}")
    print(f"Perplexity     {scores.perplexity:,.2f}")
    print(f"Bits per byte  {scores.bits_per_byte:.4f}")
    print(f"Tokens         {scores.tokens:,}, in windows of {length:,}")
    if rows:
        print_overlap_table(rows)


def print_overlap_table(rows: list["OverlapRow"]) -> None:
    names = "".join(f"{name.replace('_', ' '):>15}" for name in rows[0].bits_per_byte)
    print(f"\nBits per byte of the chunks with\noverlap up to     chunks{names}")
    for row in rows:
        cells = ["-" if bits is None else f"{bits:.4f}" for bits in row.bits_per_byte.values()]
        values = "".join(f"{cell:>15}" for cell in cells)
        print(f"{row.overlap:<13g}{row.chunks:11,}{values}")


def run(args: argparse.Namespace) -> tuple["Scores", list["OverlapRow"], int]:
    """Return the scores, a retrieval model's rows by overlap, and the sequence length that was used."""
    from shardwright.convert.load import best_device, load_model
    from shardwright.convert.source import open_model
    from shardwright.inference.evaluation import choose_length, choose_sources, evaluate
    from shardwright.inference.overlap import BASELINE, RETRIEVAL_OFF, RETRIEVAL_ON, evaluate_by_overlap
    from shardwright.inference.retrieval import open_retriever

    stored = open_model(args.model)
    device = best_device()
    length = choose_length(stored, args.seq_length)
    sources = choose_sources(stored, args.data, args.text_field)
    if len(sources) > 1 and not args.data:
        print("Each token counts alike here, while the run's val_loss weighs its sources.")
    retriever = open_retriever(stored, args.database, args.neighbors)
    baseline = open_model(args.baseline) if args.baseline else None
    if baseline and not (
        retriever and not baseline.spec.retrieval_layers and baseline.tokenizer.digest == stored.tokenizer.digest
    ):
        raise UserError("--baseline compares a retrieval model with a transformer, and both need one tokenizer.")
    module = load_model(stored, device, args.precision)
    if retriever is None:
        return evaluate(module, sources, stored.tokenizer, length, device), [], length
    modules = {RETRIEVAL_ON: module, RETRIEVAL_OFF: module}
    if baseline:
        modules[BASELINE] = load_model(baseline, device, args.precision)
    scores, rows = evaluate_by_overlap(modules, retriever, sources, stored.tokenizer, length, device)
    return scores, rows, length


if __name__ == "__main__":
    main()
