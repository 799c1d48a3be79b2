"""Writing a model in each format. A function returns what to tell, and its output appears whole or not at all."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path

import torch

from shardwright.convert.average import averaged, with_chat_template
from shardwright.convert.destination import check_destination, check_replaceable
from shardwright.convert.extras import IDS, chat_templates, described, stop_ids, usable
from shardwright.convert.families import FAMILIES
from shardwright.convert.families.qwen import QWEN
from shardwright.convert.hf_config import choose_family, obstacles
from shardwright.convert.hf_folder import SHARD_BYTES
from shardwright.convert.megatron.write import write_megatron
from shardwright.convert.mindspore_ckpt import write_ckpt
from shardwright.convert.publish import published
from shardwright.convert.qwen_vl import to_mindspore
from shardwright.convert.qwen_vl_table import language_rows
from shardwright.convert.rearrange import to_family
from shardwright.convert.source import StoredModel, open_model
from shardwright.convert.tensors import with_progress
from shardwright.convert.to_hf import as_released, tokenizer_warnings, write_release, write_retro_release
from shardwright.convert.weight_store import write_store
from shardwright.errors import UserError, missing_extra
from shardwright.stored.checkpoint import describe


@dataclass(frozen=True)
class Options:
    dtype: str | None = None  # by default as stored, or float16 where a format's readers expect it
    shard_bytes: int = SHARD_BYTES
    verify: bool = True
    overwrite: bool = False
    base: bool = False  # of a retrieval model
    context: int | None = None

    @property
    def torch_dtype(self) -> torch.dtype | None:
        return getattr(torch, self.dtype) if self.dtype else None


def convert(source: str, destination: Path, target: str, options: Options) -> list[str]:
    check_destination(destination, target in ("hf", "megatron", "shardwright"), options.overwrite)
    stored = open_model(source, options.base)  # before a new folder can make a name look like a path
    if stored.model.arch == "retro" and target in ("gguf", "megatron", "mindspore"):
        raise UserError(f"--to {target} cannot express model.arch=retro. Add --base for its transformer alone.")
    notes, has_family = [], any(not obstacles(stored.model, family) for family in FAMILIES.values())
    if stored.model.mtp_num_layers and target != "shardwright" and not (target == "hf" and has_family):
        stored, notes = (
            stored.without_mtp(),
            ["The layers of multi-token prediction are left out, because this format has no MTP"],
        )
    if options.context:
        stored = stored.with_context(options.context)
    if options.overwrite:
        check_replaceable(destination, stored.checkpoint.path)
    with published(destination, options.overwrite) as partial:
        kind, *lines = _WRITERS[target](stored, partial, options)
    return [*lines, *notes, f"Wrote {destination}: {kind}"]


def write_average(sources: Sequence[str], destination: Path) -> list[str]:
    if destination.exists() and (destination.is_file() or any(destination.iterdir())):
        raise UserError(f"{destination} exists already. Choose another name.")
    models = [open_model(source) for source in sources]
    stored = averaged(models)
    with published(destination, False) as partial:
        _to_shardwright(stored, partial, Options())
    notes = []
    if any(chat_templates(model.extras) != chat_templates(stored.extras) for model in models):
        giver = with_chat_template(models).checkpoint.path
        notes.append(f"The sources differ in their chat templates. It has the template and stop tokens of {giver}")
    return [*notes, f"Wrote {destination}: the mean of {len(models)} models, as a checkpoint of weights"]


def _context_line(stored: StoredModel) -> str:
    advice = "" if stored.chosen_context or stored.model.max_position_embeddings else "; --context states another"
    return f"It states a context of {stored.context:,} tokens{advice}"


def _dropped(stored: StoredModel, kept: Collection[str] = ()) -> list[str]:
    names = [name for name in described(stored.extras, stored.tokenizer) if name not in kept]
    return [f"Only --to hf keeps the source's {', '.join(names)}"] if names else []


def _to_hf(stored: StoredModel, folder: Path, options: Options) -> list[str]:
    if stored.model.arch == "retro":
        write_retro_release(stored, folder, options.torch_dtype, options.shard_bytes)
        return [
            "a retrieval model for shardwright. transformers has no such architecture; --base gives it a transformer"
        ]
    written, family, notes = as_released(stored)
    if options.verify and not find_spec("transformers"):
        raise missing_extra("an export without --no-verify", "transformers", "transformers")
    write_release(written, family, folder, options.torch_dtype, options.shard_bytes)
    warnings = tokenizer_warnings(stored, family)
    notes += [_context_line(stored), *usable(stored.extras, stored.tokenizer)[1], *warnings]
    if not options.verify:
        return [f"{family.architecture}, not verified", *notes]
    from shardwright.convert.verification import verify

    return [family.architecture, *verify(stored, folder, options.torch_dtype, auto_tokenizer=not warnings), *notes]


def _to_gguf(stored: StoredModel, path: Path, options: Options) -> list[str]:
    if not find_spec("gguf"):
        raise missing_extra("--to gguf", "gguf", "gguf")
    from shardwright.convert.gguf_tokenizer import MOST_STOP_TOKENS
    from shardwright.convert.to_gguf import write_gguf

    dtype = options.dtype or "float16"
    kept = [*IDS, "pad_token", "chat template"]
    if len(stop_ids(stored.extras, stored.tokenizer)) > MOST_STOP_TOKENS:
        kept.remove("eos_token_id")
    return [f"{write_gguf(stored, path, dtype)} in {dtype}", _context_line(stored), *_dropped(stored, kept)]


def _to_mindspore(stored: StoredModel, path: Path, options: Options) -> list[str]:
    model = stored.model
    tensors = to_family(stored.tensors, model, choose_family(model, [QWEN], "MindFormers"), stored.checkpoint.path)
    tensors.setdefault("lm_head.weight", tensors["transformer.wte.weight"])  # Qwen ties nothing
    with with_progress(to_mindspore(tensors, language_rows(model.num_layers))) as shown:
        write_ckpt(path, shown, options.torch_dtype or torch.float16)
    return [
        "the weights of Qwen's language model",
        f"A .ckpt has no config. This one needs {model.num_attention_heads} heads, a RoPE base of "
        f"{model.rotary_base:g} and a norm epsilon of {model.layernorm_epsilon:g}.",
        *_dropped(stored),
    ]


def _to_megatron(stored: StoredModel, folder: Path, options: Options) -> list[str]:
    flags = write_megatron(stored, folder, options.torch_dtype)
    return [
        "a torch_dist checkpoint of weights, for Megatron-LM's --load",
        f"Its flags: --finetune {flags}",
        *_dropped(stored),
    ]


def _to_shardwright(stored: StoredModel, folder: Path, options: Options) -> list[str]:
    folder.mkdir()
    with with_progress(stored.tensors) as shown:
        write_store(folder, shown, options.torch_dtype)
    describe(replace(stored.checkpoint, has_optimizer=False, extras=stored.extras), stored.tokenizer, folder)
    return ["a checkpoint of weights, for init_from="]


_WRITERS: dict[str, Callable[[StoredModel, Path, Options], list[str]]] = {
    "hf": _to_hf,
    "gguf": _to_gguf,
    "megatron": _to_megatron,
    "mindspore": _to_mindspore,
    "shardwright": _to_shardwright,
}
