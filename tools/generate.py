"""Continue a text with a model, or --chat with it: greedily, or by sampling at a --temperature."""

import argparse
import json
import os
import signal
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING

from shardwright.arguments import add_model, add_precision, add_retrieval, positive
from shardwright.convert.find import find_weights
from shardwright.cores import spin_briefly
from shardwright.errors import UserError, reported
from shardwright.tools.batch import printable

if TYPE_CHECKING:
    from shardwright.inference.generation import Sampling

_TEXT_TOKENS = 64
_ANSWER_TOKENS = 512


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add_model(parser)
    add("--prompt", default="", metavar="TEXT", help="the text to continue (default: start a new document)")
    add(
        "--chat",
        action="store_true",
        help="apply the model's chat template, and answer --prompt, or else each line that you type",
    )
    add("--system", metavar="TEXT", help="with --chat, a system message")
    add(
        "--max-new-tokens",
        type=positive(int),
        metavar="N",
        help=f"the most tokens to generate (default: {_TEXT_TOKENS}, or {_ANSWER_TOKENS} for each answer of a chat)",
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
    if args.system is not None and not args.chat:
        parser.error("--system needs --chat")
    if args.chat and (args.database or args.neighbors is not None or args.show_neighbors):
        parser.error("--chat does not go with the options for a retrieval model")
    return args


def main() -> None:
    spin_briefly()
    args = parse_arguments()
    with reported(""):
        try:
            find_weights(args.model)  # A mistake in its path shows before the slow imports.
            if args.chat:
                chat(args)
            else:
                continue_text(args)
        except BrokenPipeError:  # This happens when the output is piped into `head`.
            os._exit(128 + signal.SIGPIPE)


def sampling_of(args: argparse.Namespace) -> "Sampling":
    from shardwright.inference.generation import Sampling

    return Sampling(args.temperature, args.top_k, args.top_p or 1.0, args.seed or 0)


def chat(args: argparse.Namespace) -> None:
    """Answer each of the user's messages, and print the answer as it comes, or all of it as a line of JSON."""
    from shardwright.convert.load import best_device
    from shardwright.convert.source import open_model
    from shardwright.inference.chatting import ChatSession

    session = ChatSession(open_model(args.model), best_device(), args.precision, sampling_of(args), args.system)
    for message in [args.prompt] if args.prompt else typed_lines():
        show = (lambda part: None) if args.json else (lambda part: print(printable(part), end="", flush=True))
        answer = session.answer(message, args.max_new_tokens or _ANSWER_TOKENS, show)
        print(json.dumps(answer._asdict()) if args.json else "", flush=True)
        if not answer.has_ended:
            print(f"Note    the answer was cut off after {len(answer.new_ids):,} tokens", file=sys.stderr)
        if len(answer.prompt_ids) + len(answer.new_ids) > session.context:
            print(
                f"Note    the conversation exceeds the model's context of {session.context:,} tokens", file=sys.stderr
            )


def typed_lines() -> Iterator[str]:
    """Yield each line of the standard input that is not blank. A terminal gets a prompt, and line editing."""
    is_terminal = sys.stdin.isatty() and sys.stdout.isatty()
    if is_terminal:
        import readline  # noqa: F401 (importing it changes `input`)

        print("Type a message and press Enter. Ctrl-D ends the chat.")
    while True:
        try:
            line = input("> " if is_terminal else "").strip()
        except EOFError:
            return
        if line:
            yield line


def continue_text(args: argparse.Namespace) -> None:
    """Generate, and print the text as it comes, or all of the result as JSON."""
    from shardwright.convert.extras import stop_ids
    from shardwright.convert.load import best_device, load_model
    from shardwright.convert.source import open_model
    from shardwright.inference.generation import as_text, cached_logits, generate, prompt_ids
    from shardwright.inference.retrieval import open_retriever, retrieving_logits

    stored = open_model(args.model)
    device = best_device()
    count = args.max_new_tokens or _TEXT_TOKENS
    prompt = prompt_ids(stored, args.prompt, count)
    retriever = open_retriever(stored, args.database, args.neighbors)
    if args.show_neighbors and not retriever:
        raise UserError("--show-neighbors needs a retrieval model, with retrieval on.")
    module = load_model(stored, device, args.precision)
    retrieved_texts: list[list[str]] = []
    if retriever:
        next_logits = retrieving_logits(module, device, retriever, retrieved_texts)
    else:
        next_logits = cached_logits(module, device)
    tokens = generate(next_logits, prompt, count, stop_ids(stored.extras, stored.tokenizer), sampling_of(args))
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
