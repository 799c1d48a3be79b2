"""Continue a text with a model: greedily, or by sampling at a --temperature."""

import argparse
import json
import os
import signal

from shardwright.arguments import add_model, add_precision, add_retrieval, positive
from shardwright.cores import spin_briefly
from shardwright.errors import UserError, reported
from shardwright.tools.batch import printable


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add_model(parser)
    add("--prompt", default="", metavar="TEXT", help="the text to continue (default: start a new document)")
    add(
        "--max-new-tokens",
        type=positive(int),
        default=64,
        metavar="N",
        help="the most tokens to generate (default: %(default)s)",
    )
    add(
        "--temperature",
        type=float,
        default=0.0,
        metavar="T",
        help="the sampling temperature (default: 0, which is greedy)",
    )
    add("--top-k", type=positive(int), metavar="K", help="sample from the K likeliest tokens")
    add("--top-p", type=positive(float), metavar="P", help="nucleus sampling with this probability mass, after --top-k")
    add("--seed", type=int, metavar="N", help="the seed for sampling (default: 0)")
    add_precision(parser)
    add("--json", action="store_true", help="print one JSON object, with the exact text and the token ids")
    add_retrieval_option = add_retrieval(parser)
    add_retrieval_option("--show-neighbors", action="store_true", help="after the text, print what was retrieved")
    args = parser.parse_args()
    if not args.temperature >= 0 or (args.top_p or 1) > 1:
        parser.error("--temperature must be at least 0, and --top-p at most 1")
    if not args.temperature and (args.top_k, args.top_p, args.seed) != (None, None, None):
        parser.error("--top-k, --top-p and --seed apply only to sampling; add --temperature 1")
    return args


def main() -> None:
    spin_briefly()
    args = parse_arguments()
    with reported(""):
        try:
            run(args)
        except BrokenPipeError:  # This happens when the output is piped into `head`.
            os._exit(128 + signal.SIGPIPE)


def run(args: argparse.Namespace) -> None:
    """Generate, and print the text as it comes, or all of the result as JSON."""
    from shardwright.convert.extras import stop_ids
    from shardwright.convert.load import best_device, load_model
    from shardwright.convert.source import open_model
    from shardwright.inference.generation import Sampling, as_text, cached_logits, generate, prompt_ids
    from shardwright.inference.retrieval import open_retriever, retrieving_logits

    stored = open_model(args.model)
    device = best_device()
    prompt = prompt_ids(stored, args.prompt, args.max_new_tokens)
    sampling = Sampling(args.temperature, args.top_k, args.top_p or 1.0, args.seed or 0)
    retriever = open_retriever(stored, args.database, args.neighbors)
    if args.show_neighbors and not retriever:
        raise UserError("--show-neighbors needs a retrieval model, with retrieval on.")
    module = load_model(stored, device, args.precision)
    retrieved_texts: list[list[str]] = []
    if retriever:
        next_logits = retrieving_logits(module, device, retriever, retrieved_texts)
    else:
        next_logits = cached_logits(module, device)
    tokens = generate(next_logits, prompt, args.max_new_tokens, stop_ids(stored.extras, stored.tokenizer), sampling)
    if args.json:
        ids = list(tokens)
        text = args.prompt + "".join(as_text(stored.tokenizer, prompt, ids))
        result = {"text": text, "prompt_ids": prompt, "new_ids": ids}
        if args.show_neighbors:
            result["neighbors"] = retrieved_texts
        print(json.dumps(result))
        return
    print(printable(args.prompt), end="")
    for part in as_text(stored.tokenizer, prompt, tokens):
        print(printable(part), end="", flush=True)
    print()
    if args.show_neighbors:
        for chunk, records in enumerate(retrieved_texts):
            for rank, record in enumerate(records, 1):
                print(printable(f"\n=== chunk {chunk}, neighbour {rank}\n{record}"))


if __name__ == "__main__":
    main()
