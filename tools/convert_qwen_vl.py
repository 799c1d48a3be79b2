"""Convert Qwen-VL from a Hugging Face folder to a MindSpore .ckpt for MindFormers, or back with --reverse."""

import argparse
from pathlib import Path

from shardwright.arguments import dtype_name, local_path
from shardwright.errors import reported

# With --enable_emb_opt, every shard of the embedding has a multiple of this many rows.
SHARD_ROW_MULTIPLE = 512


def parse_boolean(text: str) -> bool:
    if text.lower() not in ("true", "false"):
        raise argparse.ArgumentTypeError(f"{text!r} is neither true nor false")
    return text.lower() == "true"


def parse_arguments() -> argparse.Namespace:
    """Parse the command line, and refuse flags that do not go together."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--torch_ckpt_dir", type=local_path, required=True, metavar="DIR", help="the Hugging Face folder"
    )
    parser.add_argument(
        "--mindspore_ckpt_path",
        type=local_path,
        default="./run/qwen_7b_ms.ckpt",
        metavar="FILE",
        help="the .ckpt file; an existing one is replaced (default: %(default)s)",
    )
    parser.add_argument(
        "--dtype",
        type=dtype_name,
        choices=("float16", "float32", "bfloat16"),
        help="the dtype to write (default: float16, or with --reverse as stored)",
    )
    for flag, purpose in (
        ("--use_qkv_concat", "keep the language model's Q, K and V in one tensor"),
        ("--enable_emb_opt", f"pad the vocabulary with zero rows, to a multiple of {SHARD_ROW_MULTIPLE} × S"),
    ):
        parser.add_argument(flag, type=parse_boolean, nargs="?", const=True, metavar="true|false", help=purpose)
    parser.add_argument(
        "--emb_strategy", type=int, metavar="S", help="the number of shards that the embedding will be split into"
    )
    parser.add_argument(
        "--vit_num_head", type=int, metavar="N", help="vision heads (default: visual.heads in config.json, or 16)"
    )
    parser.add_argument("--reverse", action="store_true", help="read FILE, and write safetensors into a new DIR")
    parser.add_argument(
        "--vocab_size", type=int, metavar="N", help="with --reverse: drop the padding after the first N rows"
    )
    args = parser.parse_args()
    for flag in ("vit_num_head", "vocab_size"):
        if getattr(args, flag) is not None and getattr(args, flag) < 1:
            parser.error(f"--{flag} must be above 0")
    if args.reverse and (args.use_qkv_concat or args.enable_emb_opt or args.emb_strategy is not None):
        parser.error(
            "--reverse takes no --use_qkv_concat, --enable_emb_opt or --emb_strategy: "
            "it finds fused tensors by itself, and --vocab_size drops padding"
        )
    if args.vocab_size and not args.reverse:
        parser.error("--vocab_size needs --reverse")
    if args.enable_emb_opt and (args.emb_strategy or 0) < 1:
        parser.error("--enable_emb_opt needs an --emb_strategy above 0")
    if args.enable_emb_opt is None and args.emb_strategy is not None:
        parser.error("--emb_strategy needs --enable_emb_opt")
    return args


def main() -> None:
    args = parse_arguments()
    with reported("Nothing was written."):
        convert(args)


def convert(args: argparse.Namespace) -> None:
    """Convert in the direction that the arguments ask for, and say what was written."""
    import torch

    from shardwright.convert.qwen_vl import ckpt_to_folder, folder_to_ckpt

    folder = args.torch_ckpt_dir.expanduser()
    path = args.mindspore_ckpt_path.expanduser()
    # MindSpore loads only files whose names end in .ckpt, in lower case.
    if path.suffix != ".ckpt" and not (args.reverse and path.is_file()):
        path = Path(f"{path}.ckpt")
    dtype = getattr(torch, args.dtype) if args.dtype else None
    if args.reverse:
        count = ckpt_to_folder(path, folder, dtype, args.vit_num_head, args.vocab_size)
        print(f"Wrote {count} tensors to {folder}. To load them, add the original model's config, code and tokenizer.")
    else:
        vocab_multiple = SHARD_ROW_MULTIPLE * args.emb_strategy if args.enable_emb_opt else 1
        fused_qkv = bool(args.use_qkv_concat)
        count = folder_to_ckpt(folder, path, dtype or torch.float16, args.vit_num_head, fused_qkv, vocab_multiple)
        print(f"Wrote {count} tensors to {path}")


if __name__ == "__main__":
    main()
