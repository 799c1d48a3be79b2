"""Megatron-LM's checkpoints, in and out, against megatron-core's own model, saving and loading."""

import os
import pickle
import re
import shutil
from functools import cache
from pathlib import Path

import pytest
import torch
import yaml

from shardwright.conf.model_schema import ModelConfig
from shardwright.convert.source import open_model
from shardwright.data.tokenizer import load_tokenizer
from shardwright.tools import from_megatron
from tests.convert.families import difference, our_logits
from tests.convert.megatron import MODELS, TOKENS, loaded_logits, save_models
from tests.convert.support import assert_same
from tests.support import column

ITERATION, FIRST = "iter_0000007", "iter_0000007/mp_rank_00_000/model_optim_rng.pt"


@pytest.fixture(scope="session")
def saved(tmp_path_factory, tokenizer):
    """The folder of the models on a layout, and their logits."""

    @cache
    def saved(names=tuple(MODELS), **layout):
        folder = tmp_path_factory.mktemp("megatron")
        logits = save_models(folder, names, **layout or {"tensor": 2, "pipeline": 2, "data": 1})
        for iteration in folder.glob("*/*"):
            load_tokenizer(str(tokenizer)).save(iteration)
        return folder, logits

    return saved


@pytest.fixture
def copy(saved, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    return lambda name, kind: Path(shutil.copytree(saved()[0] / name / kind, "copy"))


def weights(folder):
    return {name: lazy.load() for name, lazy in open_model(str(folder)).tensors.items()}


def edit(path, change):
    change(state := torch.load(path, weights_only=False))
    torch.save(state, path)


@pytest.mark.parametrize("kind", ["torch_dist", "torch"])
@pytest.mark.parametrize("name", MODELS)
def test_what_was_saved_on_tensor_2_and_pipeline_2_gives_its_logits_here(name, kind, saved):
    folder, logits = saved()
    assert difference(our_logits(folder / name / kind, TOKENS), logits[name]) < 1e-5


def test_experts_come_together_from_their_ranks(saved):
    folder, logits = saved(("sparse",), expert=2, data=2)
    for kind in ("torch_dist", "torch"):
        assert difference(our_logits(folder / "sparse" / kind, TOKENS), logits["sparse"]) < 1e-5


def test_ours_give_our_logits_there_and_come_back_bit_for_bit(saved, original, train, convert, call):
    train("run", "model.vocab_size=300", "model.init_method_std=0.2", "train.steps=1")
    sources = ["run", original("qwen3"), *(saved()[0] / name / "torch" for name in MODELS)]
    for number, source in enumerate(sources):
        flags = re.search("Its flags: (.*)", convert(source, f"out{number}", "megatron"))[1]
        Path("launch.sh").write_text(f"python pretrain_gpt.py {flags}")
        described = yaml.safe_load(call(from_megatron.main, "launch.sh").out)["model"]
        model = open_model(f"out{number}").model
        untold = {
            key: getattr(model, key) for key in ("vocab_size", "hidden_dropout", "attention_dropout", "init_method_std")
        }
        assert ModelConfig(**described | untold) == model
        assert_same(weights(f"out{number}"), weights(source))
    found = loaded_logits(
        [Path(f"out{n}/release").resolve() for n in range(len(sources))], tensor=2, pipeline=2, data=1
    )
    for number, source in enumerate(sources):
        wanted = our_logits(source, TOKENS)
        assert difference(found[number][..., : wanted.shape[-1]], wanted) < 1e-5, source
        assert our_logits(f"out{number}", TOKENS).equal(wanted)


def test_a_run_starts_from_one_and_a_release_is_made_of_one(copy, train, convert):
    folder = copy("llama", "torch_dist")
    assert "LlamaForCausalLM" in convert(folder, "release", "hf")
    short = [
        "model.hidden_size=32",
        "model.ffn_hidden_size=48",
        "model.num_layers=4",
        "model.vocab_size=512",
        "train.steps=1",
    ]
    train("theirs", *short, f"init_from={folder}", "parallel.tensor=2")
    train("ours", *short, "init_from=release")
    assert column("theirs") == pytest.approx(column("ours"), rel=1e-5)


def test_the_names_of_the_models_before_megatron_core_and_interleaved_stages_are_read(copy):
    wanted = weights(folder := copy("gpt", "torch"))
    names = {"linear_qkv": "query_key_value", "linear_proj": "dense", "pre_mlp_layernorm": "post_attention_norm"}
    names |= {"linear_fc1": "dense_h_to_4h", "linear_fc2": "dense_4h_to_h", "input_layernorm": "input_norm"}
    for rank in range(2):
        paths = [folder / ITERATION / f"mp_rank_0{rank}_00{stage}/model_optim_rng.pt" for stage in range(2)]
        states = [torch.load(path, weights_only=False) for path in paths]
        chunks = [{"language_model": {"encoder": {}}} for _ in range(4)]
        for stage, state in enumerate(states):
            for key, value in state.pop("model").items():
                if layer := re.match(r"decoder\.layers\.(\d)\.(.*)", key):
                    own = ".".join(names.get(word, word) for word in layer[2].split("."))
                    chunks[2 * stage + int(layer[1])]["language_model"]["encoder"][f"layers.0.{own}"] = value
                elif key.startswith("decoder"):
                    chunks[3]["language_model"]["encoder"][key.removeprefix("decoder.")] = value
                elif key.startswith("embedding"):
                    chunks[0]["language_model"].setdefault("embedding", {})[key.split(".")[1]] = {"weight": value}
                elif value is not None:
                    chunks[3]["word_embeddings_for_head"] = {"weight": value}
        for stage, (path, state) in enumerate(zip(paths, states, strict=True)):
            torch.save(state | {"model0": chunks[stage], "model1": chunks[2 + stage]}, path)
    assert_same(weights(folder), wanted)


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("made",)


def test_no_pickle_runs_code(copy, refused):
    wanted = weights(folder := copy("llama", "torch"))
    edit(folder / FIRST, lambda state: state.update(rng_state=MakesAFolder()))
    assert_same(weights(folder), wanted)
    shutil.rmtree(folder)
    (copy("llama", "torch_dist") / ITERATION / ".metadata").write_bytes(pickle.dumps(MakesAFolder()))
    assert "is no index of a checkpoint" in refused(folder)
    assert not Path("made").exists()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"rotary_interleaved": True}, "rotary_interleaved is true"),
        ({"position_embedding_type": "mrope"}, 'position_embedding_type is "mrope"'),
        ({"moe_router_load_balancing_type": "sinkhorn"}, 'moe_router_load_balancing_type is "sinkhorn"'),
        ({"moe_layer_freq": [1, 0, 1, 1]}, "moe_layer_freq must be"),
        ({"moe_shared_expert_intermediate_size": 25}, "25, no multiple of an expert's size"),
        ({"moe_router_topk_limited_devices": 2}, "moe_router_topk_limited_devices is 2"),
        ({"swiglu": False, "openai_gelu": True}, "openai_gelu is true"),
        ({"window_size": (6, 6)}, "window_size must be"),
        ({"ffn_hidden_size": 64}, "do not fit its args"),
        ({"expert_tensor_parallel_size": 1}, "its own expert_tensor_parallel_size"),
    ],
)
def test_an_argument_that_we_lack_is_refused_by_name(change, message, copy, refused):
    edit(copy("sparse", "torch") / FIRST, lambda state: vars(state["args"]).update(change))
    assert message in refused("copy")


def test_a_damaged_checkpoint_is_named(copy, refused):
    folder = copy("llama", "torch")
    saved = bytearray((folder / FIRST).read_bytes())
    table = torch.load(folder / FIRST, weights_only=False)["model"]["embedding.word_embeddings.weight"]
    saved[saved.index(table.numpy().tobytes()) + 5] ^= 1
    (folder / FIRST).write_bytes(saved)
    assert "model_optim_rng.pt is damaged after byte" in refused(folder)
    shutil.rmtree(folder / ITERATION / "mp_rank_01_001")
    assert "lacks the folder of tensor rank 1 in pipeline stage 1" in refused(folder)
    edit(folder / FIRST, lambda state: state.pop("args"))
    assert "stores no args" in refused(folder)
    (folder / "latest_checkpointed_iteration.txt").write_bytes(b"\xef\xbb\xbf8\r\n")
    assert "says '8', and that iteration is not there" in refused(folder)
    shutil.rmtree(folder)
    os.truncate(copy("llama", "torch_dist") / ITERATION / "__1_0.distcp", 2000)
    assert "__1_0.distcp is damaged" in refused(folder)


def test_a_model_that_gptmodel_cannot_be_is_refused(original, refused):
    assert "model.transformer_block_type=reordered_norm" in refused(original("olmo2"), "megatron", destination="out")


def test_overwrite_replaces_only_an_export(original, convert, refused):
    convert(original("qwen3"), "out", "megatron")
    convert(original("qwen2"), "out", "megatron", "--overwrite")
    Path("out/iter_0000100").mkdir()
    assert "only a model's folder" in refused(original("qwen3"), "megatron", "--overwrite", destination="out")
    Path("out/iter_0000100").rmdir()
    Path("out/latest_checkpointed_iteration.txt").unlink()
    assert "only a model's folder" in refused(original("qwen3"), "megatron", "--overwrite", destination="out")
