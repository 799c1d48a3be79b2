"""Writing the adapters of a LoRA run for PEFT. They get the names of their weights in the base's files."""

import re
from collections.abc import Collection, Mapping

import torch

from shardwright.conf.model_schema import TUNABLE_OPTIONS
from shardwright.convert.families import FAMILIES, Family
from shardwright.convert.find import find_weights, is_foreign, is_hugging_face
from shardwright.convert.hf_config import CONFIG
from shardwright.convert.hub import revision_of
from shardwright.convert.layout import RowLayout, lay_out
from shardwright.convert.merge import StoredAdapter, adapters_by_weight, alpha_of
from shardwright.convert.pinned import find_base
from shardwright.convert.rearrange import assemble, blank_tensors
from shardwright.convert.safetensors_file import write_safetensors
from shardwright.convert.source import StoredModel
from shardwright.convert.tensors import LazyTensor
from shardwright.convert.to_hf import plan_release, write_tokenizer
from shardwright.convert.towers import has_tower
from shardwright.convert.weight_store import read_store
from shardwright.errors import UserError
from shardwright.files import read_json, write_json
from shardwright.store.url_path import AnyPath, path_of
from shardwright.stored.checkpoint import Checkpoint, open_checkpoint

ADAPTER_CONFIG = "adapter_config.json"
_MERGE = "Merge the adapters with --to hf."
_EXPERT = re.compile(r".*\.experts\.\d+\.(\w+)")  # This matches a module of a routed expert.
# transformers stacks the experts, and renames some modules, as it loads a model. PEFT 0.22 follows that for the
# experts of these families, and silently leaves out the adapters of others.
_WITH_EXPERT_ADAPTERS = ("mixtral", "qwen3_moe", "qwen3_next", "deepseek_v3", "glm4_moe")
_WITH_RENAMED_MODULES = ("kimi_linear",)
# These options change the model's function, and an adapter has no place for them.
_BASE_OPTIONS = [name for name in TUNABLE_OPTIONS if not name.startswith(("moe_", "mtp_"))]


def write_adapter(stored: StoredModel, folder: AnyPath, dtype: torch.dtype | None) -> str:
    """Create `folder` with the adapters of the run whose merged model is `stored`. Return a description of the base."""
    checkpoint = None if is_foreign(stored.checkpoint.path) else open_checkpoint(stored.checkpoint.path)
    if checkpoint is None or checkpoint.config.base is None:
        raise UserError(f"{stored.checkpoint.path} has no LoRA adapters. --to peft is for a run of recipe=lora.")
    base = find_weights(str(find_base(checkpoint)))
    _check_base(stored, base)
    family = FAMILIES[base.family] if base.family else plan_release(stored).family
    if family.name in _WITH_RENAMED_MODULES:
        raise UserError(f"PEFT would ignore some adapters of {family.name}, whose modules it renames. {_MERGE}")

    layout = lay_out(stored.model, family.links)
    adapters = adapters_by_weight(read_store(checkpoint.path))
    theirs = _as_in_files(adapters, layout, stored, family)
    tensors = {}
    for module, adapter in theirs.items():
        tensors[f"base_model.model.{module}.lora_A.weight"] = adapter.a
        tensors[f"base_model.model.{module}.lora_B.weight"] = adapter.b

    # Only a name on Hugging Face is written, since a path would say nothing elsewhere, or too much.
    revision = revision_of(path_of(checkpoint.config.base.path))
    hub_name = stored.extras.base_model if revision else None
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": hub_name,
        "revision": revision,
        "r": next(iter(theirs.values())).rank,
        "lora_alpha": alpha_of(checkpoint.config.model),
        "target_modules": _target_modules(theirs, layout),
        "fan_in_fan_out": any(f"{module}.weight" in layout.their_transposed for module in theirs),
        "inference_mode": True,
    }
    folder.mkdir()
    write_safetensors(folder / "adapter_model.safetensors", tensors, dtype)
    write_json(folder / ADAPTER_CONFIG, config)
    write_tokenizer(stored, folder)
    return hub_name or (str(base.path) if is_hugging_face(base.path) else f"{base.path}, once that is exported --to hf")


def _check_base(stored: StoredModel, base: Checkpoint) -> None:
    if is_hugging_face(base.path) and has_tower(read_json(base.path / CONFIG)):
        raise UserError(f"the base has a vision tower, so the names of its layers depend on how it is loaded. {_MERGE}")
    for option in _BASE_OPTIONS:
        if getattr(stored.model, option) != getattr(base.config.model, option):
            raise UserError(f"the run has another model.{option} than its base, which an adapter cannot say. {_MERGE}")


def _as_in_files(
    adapters: Mapping[str, StoredAdapter], layout: RowLayout, stored: StoredModel, family: Family
) -> dict[str, StoredAdapter]:
    """Split the adapters as their weights are split, by the family's module names. A fused weight's parts share A."""
    copies = [copy.reversed() for copy in layout.copies if copy.target in adapters]
    a_by_weight: dict[str, LazyTensor] = {}
    for copy in copies:
        adapter = adapters[copy.source]
        expert = copy.source_row * adapter.experts // adapter.b.shape[0]
        a_by_weight[copy.target] = adapter.a.row_slice(expert * adapter.rank, (expert + 1) * adapter.rank)

    shapes = {name: (layout.their_shapes[name][0], a.shape[0]) for name, a in a_by_weight.items()}
    b_by_weight = assemble(shapes, copies, {name: adapter.b for name, adapter in adapters.items()}, buffers=set())
    if any(map(_EXPERT.match, b_by_weight)) and family.name not in _WITH_EXPERT_ADAPTERS:
        raise UserError(f"PEFT would ignore the adapters of the routed experts of {family.name}. {_MERGE}")
    # A family's files may have the rows in another order. Its function for that expects all tensors.
    packed = family.packing(blank_tensors(layout) | b_by_weight, stored.model)
    return {name.removesuffix(".weight"): StoredAdapter(a, packed[name]) for name, a in a_by_weight.items()}


def _target_modules(modules: Collection[str], layout: RowLayout) -> list[str]:
    """List the modules for PEFT. It finds the routed experts only by their last names, and so in every layer."""
    expert_names = {match[1] for match in map(_EXPERT.fullmatch, modules) if match}
    for name in layout.their_shapes:
        module = name.removesuffix(".weight")
        match = _EXPERT.fullmatch(module)
        if match and match[1] in expert_names and module not in modules:
            raise UserError(f"PEFT adapts the experts of all layers or of none, and {module} has no adapter. {_MERGE}")
    return [*(module for module in modules if not _EXPERT.fullmatch(module)), *sorted(expert_names)]
