"""Converting a model to one of the target formats. The output appears whole or not at all."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from importlib.util import find_spec
from typing import NamedTuple

import torch

from shardwright.convert.destination import check_destination, check_replaceable
from shardwright.convert.extras import TOKEN_ID_KEYS, informative_settings, stop_ids, unusable_tokens
from shardwright.convert.families import FAMILIES
from shardwright.convert.families.qwen import QWEN
from shardwright.convert.find import find_weights
from shardwright.convert.hf_config import CONFIG, can_express, choose_family
from shardwright.convert.hf_folder import SHARD_BYTES
from shardwright.convert.megatron.write import write_megatron
from shardwright.convert.mindspore_ckpt import write_ckpt
from shardwright.convert.publish import published
from shardwright.convert.qwen_vl import to_mindspore
from shardwright.convert.qwen_vl_table import language_mappings
from shardwright.convert.rearrange import to_family
from shardwright.convert.source import StoredModel, open_model
from shardwright.convert.tensors import with_progress
from shardwright.convert.to_hf import find_tower, plan_release, tokenizer_warnings, write_release, write_retro_release
from shardwright.convert.to_peft import write_adapter
from shardwright.convert.to_shardwright import write_weights_checkpoint
from shardwright.errors import UserError, missing_extra
from shardwright.files import read_json
from shardwright.store.transfer import downloaded
from shardwright.store.url_path import AnyPath

_FOLDER_TARGETS = ("hf", "peft", "megatron", "shardwright")
_RETRO_TARGETS = ("hf", "shardwright")


@dataclass(frozen=True)
class ConvertOptions:
    """The flags of the convert command."""

    dtype: str | None = None  # None means as stored, or float16 where a format's readers expect that
    shard_bytes: int = SHARD_BYTES
    verify: bool = True
    overwrite: bool = False
    base: bool = False  # If this is true, only the base transformer of a retrieval model is converted.
    context: int | None = None
    tower: str | None = None  # A release gets the vision tower of this model.

    @property
    def torch_dtype(self) -> torch.dtype | None:
        return getattr(torch, self.dtype) if self.dtype else None


class _ExportSummary(NamedTuple):
    """What the writer of a format tells the user."""

    description: str  # This is printed after "Wrote DEST: ".
    notes: list[str]


def convert(source: str, destination: AnyPath, target: str, options: ConvertOptions) -> list[str]:
    """Write the model at `source` to `destination` in the format `target`, and return the lines to print."""
    check_destination(destination, target in _FOLDER_TARGETS, options.overwrite)
    # The source is opened first, because a new folder could make a Hugging Face name look like a path.
    stored = open_model(source, options.base)
    if stored.spec.retrieval_layers and target not in _RETRO_TARGETS:
        raise UserError(f"--to {target} cannot express model.arch=retro. Add --base for its transformer alone.")
    notes = []
    if stored.model.mtp_num_layers and not _keeps_mtp(stored, target):
        stored = stored.without_mtp()
        notes.append("The layers of multi-token prediction are left out, because this format has no MTP")
    if options.context:
        stored = stored.with_context(options.context)
    if options.overwrite:
        check_replaceable(destination, stored.checkpoint.path)
        if options.tower:
            check_replaceable(destination, find_weights(options.tower).path)
    with published(destination, options.overwrite) as partial_path:
        summary = _WRITERS[target](stored, partial_path, options)
    return [*summary.notes, *notes, f"Wrote {destination}: {summary.description}"]


def _keeps_mtp(stored: StoredModel, target: str) -> bool:
    """Tell whether the format can hold the model together with its layers of multi-token prediction."""
    return target == "shardwright" or (target == "hf" and can_express(stored.model, FAMILIES.values()))


def _context_note(stored: StoredModel) -> str:
    note = f"It states a context of {stored.context:,} tokens"
    if not stored.chosen_context and not stored.model.max_position_embeddings:
        note += "; --context states another"
    return note


def _lost_settings_notes(stored: StoredModel, kept: Collection[str] = ()) -> list[str]:
    """Return a note on the source's settings that a format loses, if there are any besides those that are `kept`."""
    lost = [name for name in informative_settings(stored.extras, stored.tokenizer) if name not in kept]
    return [f"Only --to hf keeps the source's {', '.join(lost)}"] if lost else []


def _to_hf(stored: StoredModel, folder: AnyPath, options: ConvertOptions) -> _ExportSummary:
    if stored.spec.retrieval_layers and not options.tower:
        write_retro_release(stored, folder, options.torch_dtype, options.shard_bytes)
        return _ExportSummary(
            "a retrieval model for shardwright. transformers has no such architecture; --base gives it a transformer",
            notes=[],
        )
    release = plan_release(stored)
    if options.verify and not find_spec("transformers"):
        raise missing_extra("an export without --no-verify", "transformers", "transformers")
    tower = find_tower(options.tower, release.stored, release.family) if options.tower else None
    write_release(release.stored, release.family, folder, options.torch_dtype, options.shard_bytes, tower)
    warnings = tokenizer_warnings(stored, release.family, with_tower=tower is not None)
    notes = [*release.notes, _context_note(stored)]
    for key, token in unusable_tokens(stored.extras, stored.tokenizer).items():
        notes.append(f"The source's {key} {token!r} is dropped: it is no added token of tokenizer.json")
    if tower:
        notes.append(f"It has the vision tower of {options.tower}, unchanged")
    notes += warnings
    architecture = read_json(folder / CONFIG)["architectures"][0]
    if not options.verify:
        return _ExportSummary(f"{architecture}, not verified", notes)
    from shardwright.convert.verification import verify  # This imports transformers, which is optional.

    with downloaded(folder) as on_disk:
        results = verify(stored, on_disk, options.torch_dtype, auto_tokenizer=not warnings)
    return _ExportSummary(architecture, [*results, *notes])


def _to_peft(stored: StoredModel, folder: AnyPath, options: ConvertOptions) -> _ExportSummary:
    base = write_adapter(stored, folder, options.torch_dtype)
    return _ExportSummary(f"a LoRA adapter for {base}", notes=[])


def _to_gguf(stored: StoredModel, path: AnyPath, options: ConvertOptions) -> _ExportSummary:
    if not find_spec("gguf"):
        raise missing_extra("--to gguf", "gguf", "gguf")
    from shardwright.convert.gguf_tokenizer import MAX_STOP_TOKENS
    from shardwright.convert.to_gguf import write_gguf

    dtype = options.dtype or "float16"
    architecture = write_gguf(stored, path, dtype)
    kept = [*TOKEN_ID_KEYS, "pad_token", "chat template"]
    if len(stop_ids(stored.extras, stored.tokenizer)) > MAX_STOP_TOKENS:
        kept.remove("eos_token_id")
    return _ExportSummary(f"{architecture} in {dtype}", [_context_note(stored), *_lost_settings_notes(stored, kept)])


def _to_mindspore(stored: StoredModel, path: AnyPath, options: ConvertOptions) -> _ExportSummary:
    model = stored.model
    family = choose_family(model, [QWEN], "MindFormers")
    qwen_tensors = to_family(stored.tensors, model, family, stored.checkpoint.path)
    # Qwen never ties its output layer to the embedding, so a tied model needs a copy.
    qwen_tensors.setdefault("lm_head.weight", qwen_tensors["transformer.wte.weight"])
    with with_progress(to_mindspore(qwen_tensors, language_mappings(model.num_layers))) as tensors:
        write_ckpt(path, tensors, options.torch_dtype or torch.float16)
    config_note = (
        f"A .ckpt has no config. This one needs {model.num_attention_heads} heads, a RoPE base of "
        f"{model.rotary_base:g} and a norm epsilon of {model.layernorm_epsilon:g}."
    )
    return _ExportSummary("the weights of Qwen's language model", [config_note, *_lost_settings_notes(stored)])


def _to_megatron(stored: StoredModel, folder: AnyPath, options: ConvertOptions) -> _ExportSummary:
    flags = write_megatron(stored, folder, options.torch_dtype)
    notes = [f"Its flags: --finetune {flags}", *_lost_settings_notes(stored)]
    return _ExportSummary("a torch_dist checkpoint of weights, for Megatron-LM's --load", notes)


def _to_shardwright(stored: StoredModel, folder: AnyPath, options: ConvertOptions) -> _ExportSummary:
    write_weights_checkpoint(stored, folder, options.torch_dtype)
    return _ExportSummary("a checkpoint of weights, for init_from=", notes=[])


_WRITERS: dict[str, Callable[[StoredModel, AnyPath, ConvertOptions], _ExportSummary]] = {
    "hf": _to_hf,
    "peft": _to_peft,
    "gguf": _to_gguf,
    "megatron": _to_megatron,
    "mindspore": _to_mindspore,
    "shardwright": _to_shardwright,
}
