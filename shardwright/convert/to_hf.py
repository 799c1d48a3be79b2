"""A release for transformers: weights, config, tokenizer, generation config and model card."""

import json
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from shardwright.conf.model_schema import ModelConfig
from shardwright.convert.extras import GENERATION, stop_ids, usable, write_templates
from shardwright.convert.families import FAMILIES, Family
from shardwright.convert.families.llama import LLAMA
from shardwright.convert.families.qwen import QWEN2
from shardwright.convert.hf_config import CONFIG, choose_family, obstacles, write_config
from shardwright.convert.hf_folder import write_weights
from shardwright.convert.layout import lay_out
from shardwright.convert.model_card import model_card
from shardwright.convert.rearrange import to_family
from shardwright.convert.retro_release import release_config
from shardwright.convert.source import StoredModel
from shardwright.convert.splitters import splitter_of
from shardwright.convert.tensors import Lazy, with_progress
from shardwright.files import write_json, write_whole


def as_released(stored: StoredModel) -> tuple[StoredModel, Family, list[str]]:
    """The model to write, its family, and what to tell. Where several fit, an imported model goes back to its own."""
    families = sorted(FAMILIES.values(), key=lambda family: family.name != stored.checkpoint.family)
    family = choose_family(stored.model, families, "transformers")
    if tokenizer_warnings(stored, family) and stored.checkpoint.family != family.name:
        biased = replace(stored.model, bias=True)
        if not obstacles(biased, LLAMA):
            note = "It is a Llama whose other biases are zero, since transformers gives any Qwen2 Qwen's tokenizer"
            return _with_zeros(stored, biased), LLAMA, [note]
    return stored, family, []


def _with_zeros(stored: StoredModel, model: ModelConfig) -> StoredModel:
    """As `model`, with zeros for the tensors that only that has."""
    dtype, own = stored.tensors["embedding.words.weight"].dtype, lay_out(stored.model, LLAMA.links).ours
    zeros = {
        name: Lazy(shape, dtype, partial(torch.zeros, shape, dtype=dtype))
        for name, shape in lay_out(model, LLAMA.links).ours.items()
        if name not in own
    }
    checkpoint = replace(stored.checkpoint, config=replace(stored.checkpoint.config, model=model))
    return replace(stored, checkpoint=checkpoint, tensors=stored.tensors | zeros)


def tokenizer_warnings(stored: StoredModel, family: Family) -> list[str]:
    if family is not QWEN2 or splitter_of(stored.tokenizer) == "qwen2":
        return []
    return [
        "Warning: for any Qwen2 model, AutoTokenizer of transformers 5 splits text as Qwen's tokenizer does, and this "
        "one does not. Load it with PreTrainedTokenizerFast.from_pretrained."
    ]


def write_release(stored: StoredModel, family: Family, folder: Path, dtype: torch.dtype | None, shard: int) -> None:
    extras = usable(stored.extras, stored.tokenizer)[0]
    tensors = to_family(stored.tensors, stored.model, family, stored.checkpoint.path)
    with with_progress(tensors) as shown:
        write_weights(folder, shown, dtype, shard)

    tokenizer = stored.tokenizer
    kind = _main_dtype(tensors, dtype)
    start_id = [*tokenizer.start_ids, tokenizer.end_id][0]
    ids = {"bos_token_id": start_id, "eos_token_id": tokenizer.end_id, "pad_token_id": None} | extras.ids
    write_json(folder / CONFIG, write_config(stored.model, family, stored.context) | ids | {"torch_dtype": kind})
    generation = ids | {"pad_token_id": extras.ids.get("pad_token_id", tokenizer.end_id)} | extras.generation
    stops = generation["eos_token_id"]
    if stored.checkpoint.counters.step and tokenizer.end_id not in (stops if isinstance(stops, list) else [stops]):
        generation["eos_token_id"] = stop_ids(extras, tokenizer)  # training has ended its documents with that
    write_json(folder / GENERATION, generation)
    settings = {
        "bos_token": tokenizer.decoder().id_to_token(start_id),
        "model_max_length": stored.context,
        "model_input_names": ["input_ids", "attention_mask"],  # transformers 4 adds one that `generate` refuses
        "clean_up_tokenization_spaces": False,
    }
    splitter = json.loads(tokenizer.definition).get("pre_tokenizer") or {}
    if splitter.get("type") == "ByteLevel" and splitter["add_prefix_space"]:
        settings["add_prefix_space"] = True  # transformers 4 would turn it off
    tokenizer.save(folder, settings | extras.tokenizer)
    write_templates(extras, folder)
    card = model_card(stored, family.architecture, folder.name, kind, tokenizer_warnings(stored, family))
    write_whole(folder / "README.md", card)


def write_retro_release(stored: StoredModel, folder: Path, dtype: torch.dtype | None, shard: int) -> None:
    with with_progress(stored.tensors) as shown:
        write_weights(folder, shown, dtype, shard)
    write_json(folder / CONFIG, release_config(stored.checkpoint.config))
    stored.tokenizer.save(folder)
    note = (
        f"It runs in shardwright, with a retrieval database of this tokenizer and chunks of {stored.model.chunk_size}."
    )
    card = model_card(stored, "RETRO", folder.name, _main_dtype(stored.tensors, dtype), [note], library="shardwright")
    write_whole(folder / "README.md", card)


def _main_dtype(tensors: Mapping[str, Lazy], dtype: torch.dtype | None) -> str:
    return str(max(tensors.values(), key=lambda lazy: lazy.size()).written_as(dtype)).removeprefix("torch.")
