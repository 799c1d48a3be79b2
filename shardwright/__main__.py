"""The `shardwright` command: `shardwright NAME` is `python tools/NAME.py`, and `train` is `train.py`."""

import importlib
import sys
from importlib.metadata import version

# Each command has the module that implements it, and its line in the usage text.
COMMANDS = {
    "train": ("shardwright.tools.train", "train a model, for example: shardwright train +exp=tiny"),
    "prepare": ("shardwright.tools.prepare", "tokenize text into a corpus"),
    "overlap": ("shardwright.tools.overlap", "find task items and validation text in a corpus"),
    "neighbors": ("shardwright.tools.neighbors", "build a retrieval database, or show a chunk's neighbours"),
    "plan": ("shardwright.tools.plan", "list the layouts that fit a cluster, best first"),
    "verify": ("shardwright.tools.verify", "compare a layout with one process, or rehearse it on a mock GPU"),
    "report": ("shardwright.tools.report", "compare runs: a table, and a page of curves"),
    "batch": ("shardwright.tools.batch", "print the text that a step of a run trained on"),
    "replay": ("shardwright.tools.replay", "do steps of a run again, and name the first that differs"),
    "evaluate": ("shardwright.tools.evaluate", "print a model's loss on a corpus, or its scores on tasks"),
    "generate": ("shardwright.tools.generate", "continue a text with a model, or chat with it"),
    "average": ("shardwright.tools.average", "average the weights of several checkpoints"),
    "convert": ("shardwright.tools.convert", "convert to or from Hugging Face and Megatron-LM, or to GGUF"),
    "from_megatron": ("shardwright.tools.from_megatron", "turn a Megatron-LM launch script into an experiment file"),
    "convert_qwen_vl": ("shardwright.tools.convert_qwen_vl", "convert Qwen-VL to a MindSpore .ckpt, or back"),
}


def main() -> None:
    """Run the command that the first argument names. Only that command's module is imported."""
    name = sys.argv[1] if len(sys.argv) > 1 else ""
    if name in COMMANDS:
        module, _ = COMMANDS[name]
        sys.argv[:2] = [f"shardwright {name}"]
        importlib.import_module(module).main()
    elif name == "--version":
        print(f"shardwright {version('shardwright')}")
    elif name in ("-h", "--help"):
        print(_usage())
    elif name:
        sys.exit(f"error: there is no command {name!r}\n{_usage()}")
    else:
        sys.exit(_usage())


def _usage() -> str:
    lines = ["usage: shardwright COMMAND [--help] ...", "       shardwright --version", ""]
    lines += [f"  {name:17}{purpose}" for name, (_, purpose) in COMMANDS.items()]
    return "\n".join(lines)


if __name__ == "__main__":
    main()
