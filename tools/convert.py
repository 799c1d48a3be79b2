"""Convert a model between our format, Hugging Face's and Megatron-LM's, or for llama.cpp, MindSpore or PEFT."""

import argparse

from shardwright.arguments import add_model, dtype_name, path_or_url, positive
from shardwright.cores import spin_briefly
from shardwright.errors import reported

FLOAT_DTYPES = ("float32", "bfloat16", "float16")
DTYPES_BY_FORMAT = {
    "hf": FLOAT_DTYPES,
    "peft": FLOAT_DTYPES,
    "gguf": ("float32", "float16", "q8_0"),
    "mindspore": FLOAT_DTYPES,
    "megatron": FLOAT_DTYPES,
    "shardwright": FLOAT_DTYPES,
}


def parse_arguments() -> argparse.Namespace:
    """Parse the command line, and refuse flags that do not apply to the chosen format."""
    parser = argparse.ArgumentParser(description=__doc__)
    add_model(parser, "SOURCE")
    parser.add_argument(
        "destination", type=path_or_url, metavar="DEST", help="a new folder, or for gguf and mindspore a new file"
    )
    parser.add_argument("--to", choices=DTYPES_BY_FORMAT, required=True, help="the format to write")
    parser.add_argument(
        "--dtype",
        type=dtype_name,
        choices=(*FLOAT_DTYPES, "q8_0"),
        help="the dtype of the weights (default: as stored, or float16 for gguf and mindspore)",
    )
    parser.add_argument(
        "--shard-size",
        type=positive(float),
        metavar="GB",
        help="for hf: the largest size of a safetensors file (default: 5)",
    )
    parser.add_argument(
        "--context",
        type=positive(int),
        metavar="N",
        help="for hf and gguf: the context length to declare (default: as in training)",
    )
    parser.add_argument(
        "--no-verify", action="store_true", help="for hf: skip the check in transformers, which loads the whole model"
    )
    parser.add_argument(
        "--base", action="store_true", help="convert a RETRO model's base transformer, without its retrieval layers"
    )
    parser.add_argument(
        "--tower", metavar="MODEL", help="for hf: add the vision tower of this Hugging Face model, unchanged"
    )
    parser.add_argument("--overwrite", action="store_true", help="replace DEST and everything in it")
    args = parser.parse_args()
    if args.dtype and args.dtype not in DTYPES_BY_FORMAT[args.to]:
        parser.error(f"--to {args.to} takes the --dtype {' or '.join(DTYPES_BY_FORMAT[args.to])}")
    if args.to != "hf" and (args.shard_size or args.no_verify or args.tower):
        parser.error("--shard-size, --no-verify and --tower apply only to --to hf")
    if args.context and args.to not in ("hf", "gguf"):
        parser.error("--context applies only to --to hf or gguf")
    if args.to == "mindspore" and args.destination.suffix != ".ckpt":
        parser.error("MindSpore loads only files whose names end in .ckpt")
    return args


def main() -> None:
    spin_briefly()
    args = parse_arguments()
    with reported(f"Nothing was written to {args.destination}."):
        from shardwright.convert.targets import ConvertOptions, convert  # This imports torch, which --help need not.

        options = ConvertOptions(
            dtype=args.dtype,
            shard_bytes=round(args.shard_size * 1e9) if args.shard_size else ConvertOptions.shard_bytes,
            verify=not args.no_verify,
            overwrite=args.overwrite,
            base=args.base,
            context=args.context,
            tower=args.tower,
        )
        print(*convert(args.model, args.destination, args.to, options), sep="\n")


if __name__ == "__main__":
    main()
