"""Average the weights of several checkpoints of one model, into a checkpoint of weights.

shardwright average runs/tiny/checkpoints/step_* --out soup
"""

import argparse

from shardwright.arguments import add_plugins, path_or_url
from shardwright.cores import spin_briefly
from shardwright.errors import reported


def main() -> None:
    spin_briefly()
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "models", nargs="+", metavar="CHECKPOINT", help="checkpoints, run folders or Hugging Face models"
    )
    parser.add_argument("--out", type=path_or_url, required=True, metavar="DEST", help="a new folder")
    add_plugins(parser)
    args = parser.parse_args()
    if len(args.models) < 2:
        parser.error("give at least two checkpoints; a run folder stands for only its newest one")
    with reported(f"Nothing was written to {args.out}."):
        from shardwright.convert.average import write_average

        print(*write_average(args.models, args.out), sep="\n")


if __name__ == "__main__":
    main()
