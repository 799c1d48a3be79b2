"""Print the text that a step of a run trains on, with its sources. No model is loaded.

Where the loss leaves tokens out, ⟦ and ⟧ enclose those that count.
"""

import argparse
import json
import signal
from dataclasses import asdict

from shardwright.arguments import add_plugins, path_or_url
from shardwright.errors import reported
from shardwright.training.step_samples import samples_of_step


def printable(text: str) -> str:
    """Escape control characters. A corpus may hold escape sequences, which a terminal would obey."""
    return "".join(char if char.isprintable() or char in "\n\t" else ascii(char)[1:-1] for char in text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=path_or_url, metavar="RUN", help="a run folder")
    parser.add_argument("--step", type=int, required=True, metavar="N", help="from 1; it may be yet to come")
    parser.add_argument("--json", action="store_true", help="print one object per sample, with its token ids")
    add_plugins(parser)
    args = parser.parse_args()
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # This ends quietly under `| head`.
    with reported():
        for sample in samples_of_step(args.run, args.step):
            if args.json:
                print(json.dumps(asdict(sample)))
                continue
            documents = ", ".join(map(str, sample.documents))
            note = ", passed over by train.skip_steps" if sample.skipped else ""
            print(printable(f"=== sample {sample.number}: {sample.source}, epoch {sample.epoch}"), end="")
            print(f", document {documents}{note}\n{printable(sample.text)}\n")


if __name__ == "__main__":
    main()
