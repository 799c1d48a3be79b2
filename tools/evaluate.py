"""Print a model's loss, perplexity and bits per byte on a corpus, or its scores on --tasks."""

import argparse
import json
import sys
from contextlib import redirect_stdout
from typing import TYPE_CHECKING

from shardwright.arguments import add_model, add_precision, add_retrieval, path_or_url, positive, task_entries
from shardwright.convert.find import find_weights
from shardwright.cores import spin_briefly
from shardwright.data.tasks.find import find_tasks
from shardwright.data.tasks.scores import describe_metrics, tokenize_task, write_results
from shardwright.errors import UserError, reported
from shardwright.files import default_cache
from shardwright.tools.batch import printable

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
    add(
        "--tasks",
        nargs="+",
        metavar="TASK",
        help="score these tasks instead: names from lm-evaluation-harness, or files; mmlu:5 has 5 few-shot examples",
    )
    add("--results", type=path_or_url, metavar="DIR", help="with --tasks, write each item's result into this folder")
    add(
        "--seq-length",
        type=positive(int),
        metavar="N",
        help="the sequence length (default: as in training; with --tasks, the model's context)",
    )
    add_precision(parser)
    add("--json", action="store_true", help="print one JSON object")
    add_retrieval_option = add_retrieval(parser)
    add_retrieval_option("--baseline", metavar="CHECKPOINT", help="a transformer to score on the same chunks")
    args = parser.parse_args()
    if args.text_field != "text" and not args.data:
        parser.error("--text-field needs --data")
    if args.tasks and (args.data or args.baseline or args.database or args.neighbors is not None):
        parser.error("--tasks does not go with --data or with the options for a retrieval model")
    if args.results and not args.tasks:
        parser.error("--results needs --tasks")
    return args


def main() -> None:
    spin_briefly()
    args = parse_arguments()
    if args.tasks:
        print_task_scores(args)
    else:
        print_loss(args)


def print_task_scores(args: argparse.Namespace) -> None:
    with reported(""), redirect_stdout(sys.stderr):  # Progress is no part of the result.
        metrics_by_task = score_tasks(args)
    if args.json:
        print(json.dumps(metrics_by_task))
        return
    width = max(map(len, metrics_by_task))
    for name, metrics in metrics_by_task.items():
        print(f"{printable(name):{width}}  {describe_metrics(metrics)}")


def score_tasks(args: argparse.Namespace) -> dict[str, dict[str, float]]:
    """Return the metrics of each task, by its name."""
    find_weights(args.model)  # A mistake in a name or a path shows before the slow imports.
    question_sets = find_tasks(task_entries(args.tasks), default_cache(), print).question_sets

    from shardwright.convert.load import best_device, load_model
    from shardwright.convert.source import open_model
    from shardwright.inference.evaluation import choose_length
    from shardwright.inference.tasks import score_task

    stored = open_model(args.model)
    if not stored.spec.architecture.supports_tasks:
        raise UserError(
            "--tasks needs a transformer, since a task has no neighbours to retrieve. Use `convert --base`."
        )
    length = choose_length(stored, args.seq_length or stored.context)
    tasks = [tokenize_task(questions, stored.tokenizer, length, print) for questions in question_sets]
    if args.results:
        args.results.mkdir(parents=True, exist_ok=True)
    device = best_device()
    module = load_model(stored, device, args.precision)
    metrics_by_task = {}
    for task in tasks:
        results = score_task(task, module, length, device)
        metrics_by_task[task.name] = task.metrics(results)
        if args.results:
            write_results(args.results, task.name, results)
    return metrics_by_task


def print_loss(args: argparse.Namespace) -> None:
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
    find_weights(args.model)  # A mistake in its path shows before the slow imports.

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
