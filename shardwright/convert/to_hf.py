"""Writing a release for transformers: weights, config, tokenizer, generation config and model card."""

import json
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch

from shardwright.conf.model_schema import ModelConfig
from shardwright.convert.extras import GENERATION_CONFIG, start_id, stop_ids, without_unusable_tokens, write_templates
from shardwright.convert.families import FAMILIES, Family
from shardwright.convert.families.llama import LLAMA
from shardwright.convert.families.qwen import QWEN2
from shardwright.convert.families.qwen3_next import QWEN3_5, QWEN3_5_MOE
from shardwright.convert.families.table import Json
from shardwright.convert.find import find_weights, is_hugging_face
from shardwright.convert.hf_config import CONFIG, can_express, choose_family, write_config
from shardwright.convert.hf_folder import read_weights, write_weights
from shardwright.convert.layout import lay_out
from shardwright.convert.model_card import model_card
from shardwright.convert.pre_tokenizers import pre_tokenizer_name
from shardwright.convert.rearrange import to_family
from shardwright.convert.retro_release import release_config
from shardwright.convert.source import StoredModel
from shardwright.convert.tensors import LazyTensor, dtype_name, with_progress
from shardwright.convert.towers import has_tower, named_as_in, tower_tensors, with_text_config
from shardwright.errors import UserError
from shardwright.files import read_json, write_json, write_whole
from shardwright.store.transfer import copy_file
from shardwright.store.url_path import AnyPath


class ReleasePlan(NamedTuple):
    """The model as it will be written, the family that it will be written as, and notes for the user."""

    stored: StoredModel
    family: Family
    notes: list[str]


def plan_release(stored: StoredModel) -> ReleasePlan:
    """Choose the family of a release. Where several fit, an imported model goes back to the one that it came from."""
    families = sorted(FAMILIES.values(), key=lambda family: family.name != stored.checkpoint.family)
    family = choose_family(stored.model, families, "transformers")
    if tokenizer_warnings(stored, family) and stored.checkpoint.family != family.name:
        with_biases = replace(stored.model, bias=True)
        if can_express(with_biases, [LLAMA]):
            note = "It is a Llama whose other biases are zero, since transformers gives any Qwen2 Qwen's tokenizer"
            return ReleasePlan(_with_zero_tensors(stored, with_biases), LLAMA, [note])
    return ReleasePlan(stored, family, notes=[])


def _with_zero_tensors(stored: StoredModel, model: ModelConfig) -> StoredModel:
    """Turn a Llama-style model into `model`, with zeros for the tensors that it did not have."""
    dtype = stored.tensors["embedding.words.weight"].dtype
    existing = lay_out(stored.model, LLAMA.links).our_shapes
    zeros = {
        name: LazyTensor(shape, dtype, partial(torch.zeros, shape, dtype=dtype))
        for name, shape in lay_out(model, LLAMA.links).our_shapes.items()
        if name not in existing
    }
    return replace(stored.with_model(model), tensors=stored.tensors | zeros)


def tokenizer_warnings(stored: StoredModel, family: Family, with_tower: bool = False) -> list[str]:
    """Return a warning if transformers' AutoTokenizer would not follow the release's tokenizer.json."""
    if family is QWEN2:
        models, imposed = "Qwen2 model", "qwen2"
    elif family is QWEN3_5_MOE or (family is QWEN3_5 and with_tower):
        models, imposed = "Qwen3.5 with experts or a vision tower", "qwen35"
    else:
        return []
    if pre_tokenizer_name(stored.tokenizer) == imposed:
        return []
    return [
        f"Warning: for any {models}, AutoTokenizer of transformers 5 splits text as Qwen's tokenizer does, and this "
        "one does not. Load it with PreTrainedTokenizerFast.from_pretrained."
    ]


def find_tower(source: str, stored: StoredModel, family: Family) -> AnyPath:
    """Return the folder of the model whose vision tower a release is to get, and refuse one that does not suit it."""
    original = find_weights(source)
    if not is_hugging_face(original.path) or not has_tower(read_json(original.path / CONFIG)):
        raise UserError(f"{source} has no vision tower. Give --tower the Hugging Face model that the run started from.")
    ours = family.name, stored.model.hidden_size, stored.model.vocab_size
    theirs = original.family, original.config.model.hidden_size, original.config.model.vocab_size
    if ours != theirs:
        shapes = ["a {} of hidden size {} and {} tokens".format(*shape) for shape in (theirs, ours)]
        raise UserError(f"the tower of {source} is for {shapes[0]}, and this model is {shapes[1]}.")
    return original.path


def write_release(
    stored: StoredModel,
    family: Family,
    folder: AnyPath,
    dtype: torch.dtype | None,
    shard_bytes: int,
    tower: AnyPath | None = None,
) -> None:
    """Create `folder` with all the files of a model of `family`, and with the vision tower of the model in `tower`."""
    tensors = to_family(stored.tensors, stored.model, family, stored.checkpoint.path)
    main_dtype = _main_dtype_name(tensors, dtype)
    config = (
        write_config(stored.model, family, stored.context) | _special_token_ids(stored) | {"torch_dtype": main_dtype}
    )
    if tower:
        original = read_weights(tower)
        unchanged = {name: replace(lazy, keeps_dtype=True) for name, lazy in tower_tensors(original).items()}
        tensors = named_as_in(original, tensors) | unchanged
        config = with_text_config(read_json(tower / CONFIG), config)
    with with_progress(tensors) as tracked:
        write_weights(folder, tracked, dtype, shard_bytes)
    for path in tower.glob("*processor_config.json") if tower else ():
        copy_file(path, folder / path.name)
    write_json(folder / CONFIG, config)
    write_tokenizer(stored, folder)
    card = model_card(
        stored,
        config["architectures"][0],
        folder.name,
        main_dtype,
        tokenizer_warnings(stored, family, with_tower=tower is not None),
    )
    write_whole(folder / "README.md", card)


def write_tokenizer(stored: StoredModel, folder: AnyPath) -> None:
    """Write the tokenizer, with the chat templates and the generation config that name its tokens."""
    write_json(folder / GENERATION_CONFIG, _generation_config(stored))
    stored.tokenizer.save(folder, _tokenizer_config(stored))
    write_templates(stored.extras, folder)


def _special_token_ids(stored: StoredModel) -> Json:
    """Return the ids for config.json. Those of the model's source take precedence over the tokenizer's."""
    ids = {"bos_token_id": start_id(stored.tokenizer), "eos_token_id": stored.tokenizer.end_id, "pad_token_id": None}
    return ids | stored.extras.ids


def _generation_config(stored: StoredModel) -> Json:
    extras = stored.extras
    end_id = stored.tokenizer.end_id
    config = _special_token_ids(stored) | {"pad_token_id": extras.ids.get("pad_token_id", end_id)} | extras.generation
    eos_ids = config["eos_token_id"]
    stops_at_end_id = end_id in eos_ids if isinstance(eos_ids, list) else end_id == eos_ids
    # Training has ended every document with `end_id`, so a trained model must also stop there.
    if stored.checkpoint.counters.step and not stops_at_end_id:
        config["eos_token_id"] = stop_ids(extras, stored.tokenizer)
    return config


def _tokenizer_config(stored: StoredModel) -> Json:
    tokenizer = stored.tokenizer
    config = {
        "bos_token": tokenizer.decoder().id_to_token(start_id(tokenizer)),
        "model_max_length": stored.context,
        # By default transformers 4 adds an input that `generate` refuses.
        "model_input_names": ["input_ids", "attention_mask"],
        "clean_up_tokenization_spaces": False,
    }
    pre_tokenizer = json.loads(tokenizer.definition).get("pre_tokenizer") or {}
    if pre_tokenizer.get("type") == "ByteLevel" and pre_tokenizer["add_prefix_space"]:
        config["add_prefix_space"] = True  # transformers 4 would otherwise turn it off.
    return config | without_unusable_tokens(stored.extras, tokenizer).tokenizer


def write_retro_release(stored: StoredModel, folder: AnyPath, dtype: torch.dtype | None, shard_bytes: int) -> None:
    """Create `folder` with a retrieval model, whose tensors keep our names."""
    with with_progress(stored.tensors) as tracked:
        write_weights(folder, tracked, dtype, shard_bytes)
    write_json(folder / CONFIG, release_config(stored.checkpoint.config))
    stored.tokenizer.save(folder)
    note = (
        f"It runs in shardwright, with a retrieval database of this tokenizer and chunks of {stored.model.chunk_size}."
    )
    main_dtype = _main_dtype_name(stored.tensors, dtype)
    card = model_card(stored, "RETRO", folder.name, main_dtype, [note], library="shardwright")
    write_whole(folder / "README.md", card)


def _main_dtype_name(tensors: Mapping[str, LazyTensor], dtype: torch.dtype | None) -> str:
    """Name the dtype in which the largest tensor is written."""
    largest = max(tensors.values(), key=lambda lazy: lazy.nbytes())
    return dtype_name(largest.written_dtype(dtype))
