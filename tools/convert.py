"""Convert a model between our checkpoints, Hugging Face's and Megatron-LM's, or write it for llama.cpp or MindSpore."""

import argparse

from shardwright.arguments import add_model, dtype_name, local_path, positive
from shardwright.cores import spin_briefly
from shardwright.errors import reported

FLOATS = ("float32", "bfloat16", "float16")
DTYPES = {"hf": FLOATS, "gguf": ("float32", "float16", "q8_0"), "mindspore": FLOATS}
DTYPES |= {"megatron": FLOATS, "shardwright": FLOATS}


def main() -> None:
    spin_briefly()
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add_model(parser, "SOURCE")
    add("destination", type=local_path, metavar="DEST", help="a new folder, or for gguf and mindspore a new file")
    add("--to", choices=DTYPES, required=True, help="the format to write")
    add(
        "--dtype",
        type=dtype_name,
        choices=(*FLOATS, "q8_0"),
        help="the dtype of the weights (default: as stored, or float16 for gguf and mindspore)",
    )
    add(
        "--shard-size",
        type=positive(float),
        metavar="GB",
        help="for hf: the largest size of a safetensors file (default: 5)",
    )
    add(
        "--context",
        type=positive(int),
        metavar="N",
        help="for hf and gguf: the context length to declare (default: as in training)",
    )
    add("--no-verify", action="store_true", help="for hf: skip the check in transformers, which loads the whole model")
    add("--base", action="store_true", help="convert a RETRO model's base transformer, without its retrieval layers")
    add("--overwrite", action="store_true", help="replace DEST and everything in it")
    args = parser.parse_args()
    if args.dtype and args.dtype not in DTYPES[args.to]:
        parser.error(f"--to {args.to} takes the --dtype {' or '.join(DTYPES[args.to])}")
    if args.to != "hf" and (args.shard_size or args.no_verify):
        parser.error("--shard-size and --no-verify apply only to --to hf")
    if args.context and args.to not in ("hf", "gguf"):
        parser.error("--context applies only to --to hf or gguf")
    if args.to == "mindspore" and args.destination.suffix != ".ckpt":
        parser.error("MindSpore loads only files whose names end in .ckpt")
    with reported(f"Nothing was written to {args.destination}."):
        from shardwright.convert.targets import Options, convert

        shard = round(args.shard_size * 1e9) if args.shard_size else Options.shard_bytes
        options = Options(args.dtype, shard, not args.no_verify, args.overwrite, args.base, args.context)
        print(*convert(args.model, args.destination.expanduser(), args.to, options), sep="\n")


if __name__ == "__main__":
    main()
