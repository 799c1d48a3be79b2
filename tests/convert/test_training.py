"""From a Hugging Face folder into training, and from training into a release."""

import json
import shlex
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

from shardwright.__main__ import main
from shardwright.convert import safetensors_file, to_hf
from shardwright.convert.source import fill, open_model, read_tensors
from shardwright.data.tokenizer_training import train_tokenizer
from shardwright.files import map_range
from shardwright.launch import command
from shardwright.parallel.placement import Piece
from shardwright.training.step_samples import samples_of_step
from tests.convert.families import difference, edit_config, our_logits, reload, their_logits
from tests.convert.support import assert_same, loaded
from tests.support import FOUR_LAYERS, column, stored_tensors

BRIEFLY = ["train.steps=2", "train.seq_length=16", "train.global_batch_size=4", "optim.lr=0.01"]


def first_loss_in_transformers(source, run):
    windows = torch.tensor([sample.tokens for sample in samples_of_step(Path(run), 1)])
    return F.cross_entropy(reload(source)(windows[:, :-1]).logits.flatten(0, 1), windows[:, 1:].flatten()).item()


def weights(run, step):
    tensors = stored_tensors(run, step)
    return {name.removeprefix("weight/"): tensors[name] for name in tensors if name.startswith("weight/")}


@pytest.fixture
def start(call, text):
    def start(source, *overrides, key="init_from"):
        return call(command.main, f"{key}={source}", f"data.path={text}", "run.dir=run", *BRIEFLY, *overrides)

    return start


@pytest.mark.parametrize(
    ("case", "overrides"),
    [
        ("gpt2", ["parallel.tensor=2", "parallel.data=2"]),
        ("qwen3", ["parallel.pipeline=2"]),
        ("mixtral", ["parallel.expert=2"]),
        ("llama", ["recipe=upcycle", "moe=mixtral", "parallel.expert=2"]),
    ],
)
def test_training_starts_at_the_loss_of_transformers(case, overrides, original, start):
    assert start(original(case), *overrides).code == 0
    assert column("run")[0] == pytest.approx(first_loss_in_transformers(original(case), "run"), rel=1e-5)


def test_a_piece_reads_only_its_own_expert(original, monkeypatch):
    sizes = []

    def noting(path, start, size):
        sizes.append(size)
        return map_range(path, start, size)

    monkeypatch.setattr(safetensors_file, "map_range", noting)
    piece = Piece("decoder.layers.1.mlp.experts.fc1.weight", (512, 32), (2 * 128 + 70, 0), torch.zeros(10, 32), False)
    fill([piece], read_tensors(original("mixtral")))
    gate = "model.layers.1.block_sparse_moe.experts.2.w1.weight"
    assert sizes == [piece.values.nbytes]
    assert torch.equal(piece.values, load_file(original("mixtral") / "model.safetensors")[gate][6:16])


def test_a_step_at_rate_zero_in_bf16_leaves_imported_weights_as_they_were(original, start, convert):
    convert(original("llama"), "ours", "shardwright", "--dtype=bf16")
    assert start("ours", "train.precision=bf16", "optim.lr=0").code == 0
    convert("run", "back", "hf")
    wanted = load_file(original("llama") / "model.safetensors")
    assert_same(load_file("back/model.safetensors"), {name: wanted[name].bfloat16().float() for name in wanted})


def test_weights_alone_are_refused_for_a_fork_or_a_resume(original, start, convert):
    convert(original("llama"), "ours", "shardwright")
    results = [start(source, key="resume_from") for source in ("ours", original("llama"))]
    assert not Path("run").exists()
    shutil.copytree("ours", "run/checkpoints/step_00000001")
    for result in (*results, start("ours")):
        assert result.code == 1 and "no optimizer state" in result.err and "init_from=" in result.err


def test_a_bad_folder_is_refused_before_the_run_has_one(own_copy, start, tokenizer):
    folder = own_copy("llama")
    edit_config(folder, num_hidden_layers=3)
    assert "model.layers.2.input_layernorm.weight is missing" in start(folder).err
    edit_config(folder, num_hidden_layers=2)
    (folder / "tokenizer.json").unlink()
    assert "data.tokenizer=" in start(folder).err
    assert not Path("run").exists()
    assert start(folder, f"data.tokenizer={tokenizer}").code == 0


@pytest.mark.parametrize("tied", [True, False])
def test_an_export_from_tensor_and_pipeline_ranks_is_what_was_trained(tied, train, convert):
    options = ["model.bias=true", f"model.share_embeddings_and_output_weights={tied}", FOUR_LAYERS, "train.steps=3"]
    train("run", *options, "parallel.tensor=2", "parallel.pipeline=2", "checkpoint.every=1", "checkpoint.keep=3")
    convert("run", "release", "hf")
    theirs, ours = load_file("release/model.safetensors"), weights("run", 3)
    assert_same(loaded(open_model("run").tensors), ours)
    words = theirs["model.embed_tokens.weight"]
    assert words.shape == (300, 32) and ("lm_head.weight" in theirs) != tied  # ranks pad it to 512
    assert torch.equal(words, ours["embedding.words.weight"])
    assert not torch.equal(words, weights("run", 1)["embedding.words.weight"])
    for kind in ("weight", "bias"):
        halves = [theirs[f"model.layers.3.mlp.{half}_proj.{kind}"] for half in ("up", "gate")]
        assert torch.equal(torch.cat(halves), ours[f"decoder.layers.3.mlp.fc1.{kind}"])
    assert difference(their_logits("release"), our_logits("run")) < 1e-4


def test_an_export_from_expert_and_pipeline_ranks_has_every_tensor_in_the_shard_that_its_index_names(train, convert):
    train("run", "moe=mixtral", FOUR_LAYERS, "parallel.expert=2", "parallel.pipeline=2", "train.steps=2")
    convert("run", "release", "hf", "--shard-size=0.00005")
    shards = {path.name: load_file(path) for path in Path("release").glob("*.safetensors")}
    index = json.loads(Path("release/model.safetensors.index.json").read_text())
    assert len(shards) > 10
    assert index["weight_map"] == {name: file for file in shards for name in shards[file]}
    assert index["metadata"]["total_size"] == sum(tensor.nbytes for tensor in weights("run", 2).values())
    assert difference(their_logits("release"), our_logits("run")) < 1e-4


def test_a_finished_run_names_commands_that_work_and_its_release_is_complete(train, call, text):
    odd = shutil.copy(text, "a`<img src=x>.jsonl")
    lines = train("my run", f"data.path='{odd}'").out.splitlines()[-3:]
    commands = [shlex.split(line.partition(" shardwright ")[2]) for line in lines]
    assert [words[0] for words in commands] == ["generate", "evaluate", "convert"]
    assert [call(main, *words).code for words in commands] == [0, 0, 0]
    files = {path.name for path in Path("my run/hf").iterdir()}
    assert files == {"README.md", "chat_template.jinja", "model.safetensors", "tokenizer.json"} | {
        f"{kind}config.json" for kind in ("", "generation_", "tokenizer_")
    }
    card = Path("my run/hf/README.md").read_text()
    assert f"| 6 | {column('my run')[-1]:.4f} | {column('my run', 'val_loss')[-1]:.4f} |" in card
    assert f"\n    - {odd}\n" in card and "lr: 0.01" in card and str(Path.cwd()) not in card


def test_a_checkpoint_from_before_conversion_existed_still_resumes(train, trained):
    trained("run", "train.stop_at=2")
    file = Path("run/checkpoints/step_00000002/checkpoint.json")
    stored = json.loads(file.read_text())
    file.write_text(json.dumps({key: stored[key] for key in ("format", "version", "counters", "data", "config")}))
    assert "Resuming from" in train("run").out


def test_a_start_token_is_kept_through_training(own_copy, start, convert):
    from tokenizers import Tokenizer, processors
    from transformers import AutoTokenizer

    folder = own_copy("llama")
    backend = Tokenizer.from_file(str(folder / "tokenizer.json"))
    plain = backend.encode("the token").ids
    backend.add_special_tokens(["<s>"])
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 300)])
    backend.save(str(folder / "tokenizer.json"))
    assert start(folder).code == 0
    for source, release in ((folder, "same"), ("run", "trained")):
        convert(source, release, "hf")
        assert AutoTokenizer.from_pretrained(release)("the token").input_ids == [300, *plain]


def test_a_model_that_no_family_expresses_is_refused_with_its_options(train, refused):
    train("run", "model.position_embedding_type=alibi", "model.headscale=true", "train.steps=1")
    for target in ("hf", "gguf", "mindspore"):
        message = refused("run", target)
        assert "model.position_embedding_type=alibi (it has rope)" in message and "model.headscale=true" in message


def test_verification_stops_an_export_that_computes_something_else(original, refused, convert, monkeypatch):
    write = to_hf.write_config
    monkeypatch.setattr(to_hf, "write_config", lambda model, *rest: write(replace(model, rotary_base=1e4), *rest))
    assert "its logits differ from ours" in refused(original("llama"), "hf")
    assert "not verified" in convert(original("llama"), "release", "hf", "--no-verify")


def test_a_tokenizer_that_transformers_would_replace_is_warned_of_or_else_refused(
    own_copy, convert, refused, monkeypatch
):
    folder = own_copy("qwen2")
    train_tokenizer(["a\n\n    b" * 9], 280).save(folder)  # Qwen's splits an indent from the line break.
    told = convert(folder, "release", "hf")
    assert "PreTrainedTokenizerFast" in told and "but not AutoTokenizer" in told and "Verified" not in told
    assert "PreTrainedTokenizerFast" in Path("release/README.md").read_text()
    monkeypatch.setattr(to_hf, "pre_tokenizer_name", lambda _: "qwen2")
    assert "its tokenizer gives other ids" in refused(folder, "hf")


def test_a_narrower_dtype_is_verified_and_its_cost_is_printed(original, convert):
    assert "Rounding the weights to bfloat16" in convert(original("llama"), "release", "hf", "--dtype=bfloat16")
    assert reload("release", "auto").dtype == torch.bfloat16
    wanted = load_file(original("llama") / "model.safetensors")
    assert_same(load_file("release/model.safetensors"), {name: wanted[name].bfloat16() for name in wanted})
