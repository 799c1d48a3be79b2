"""Find the task items and the validation text that occur in a corpus, whatever their case, spacing and punctuation."""

import argparse
import json
import signal
import sys
from contextlib import redirect_stdout

from shardwright.arguments import add_document_reading, add_ngram, task_entries
from shardwright.data.documents import DocumentReader
from shardwright.data.overlap.index import DEFAULT_NGRAM, NgramIndex
from shardwright.data.overlap.search import OverlapSearch, ReferenceOverlap
from shardwright.data.overlap.texts import TextReader
from shardwright.data.tokenizer import load_tokenizer
from shardwright.errors import reported
from shardwright.progress import Progress
from shardwright.tools.batch import printable

_SHOWN_ITEMS = 5
_PROGRESS_STEPS = 10_000


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("corpora", nargs="+", metavar="CORPUS", help="a prepared corpus, .bin/.idx files or raw text, as in data.path")
    add("--tasks", nargs="+", metavar="TASK", help="search for the items of these tasks, named as in eval.tasks")
    add("--text", nargs="+", default=[], metavar="PATH", help="search for these documents, such as data.val_path")
    add_ngram(parser)
    add("--tokenizer", metavar="NAME_OR_PATH", help="the tokenizer of .bin/.idx files")
    add_document_reading(parser)
    add("--json", action="store_true", help="print one JSON object, with every item that was found")
    args = parser.parse_args()
    if not (args.tasks or args.text):
        parser.error("say what to search for, with --tasks or --text")
    return args


def main() -> None:
    args = parse_arguments()
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # This ends the command quietly under `| head`.
    with reported(""), redirect_stdout(sys.stderr):  # Progress is no part of the result.
        search = run(args)
    if args.json:
        references = [
            overlap._asdict() | {"found": [item._asdict() for item in overlap.found]} for overlap in search.overlaps()
        ]
        counts = {"documents": search.documents, "overlapping_documents": search.overlapping_documents}
        print(json.dumps(counts | {"references": references}))
        return
    for overlap in search.overlaps():
        print(printable(describe(overlap)))
    print(f"{search.overlapping_documents:,} of the {search.documents:,} documents have such text.")


def run(args: argparse.Namespace) -> OverlapSearch:
    """Index what is to be found, and read each corpus once."""
    reader = DocumentReader(args.text_field, args.format, args.skip_bad, args.separator)
    texts = TextReader(reader, load_tokenizer(args.tokenizer) if args.tokenizer else None, print)
    corpora = [texts.documents(location) for location in args.corpora]
    search = OverlapSearch(
        NgramIndex(texts.references(task_entries(args.tasks), args.text), args.ngram or DEFAULT_NGRAM)
    )
    for documents in corpora:
        with Progress(_PROGRESS_STEPS) as progress:
            for share in search.scan(documents):
                progress.update(int(share * _PROGRESS_STEPS), f"{share:.0%}  {search.documents:,} documents")
    return search


def describe(overlap: ReferenceOverlap) -> str:
    """Say how many items of a task or a file were found, and where the first few are."""
    found = overlap.found
    heading = (
        f"{overlap.name}: found {len(found):,} of {overlap.items:,} items ({len(found) / max(overlap.items, 1):.1%})"
    )
    if overlap.too_short:
        heading += f"; {overlap.too_short:,} have too few words to search for"
    lines = [heading]
    for item in found[:_SHOWN_ITEMS]:
        lines += [f"  {item.item}: {item.share:.0%} of its n-grams, first in {item.document}", f'    "{item.text}"']
    if len(found) > _SHOWN_ITEMS:
        lines.append(f"  and {len(found) - _SHOWN_ITEMS:,} more, which --json lists")
    return "\n".join(lines)


if __name__ == "__main__":
    main()
