import json
import re
import zipfile
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from shardwright.convert.hf_folder import read_weights, write_weights
from shardwright.convert.mindspore_ckpt import read_ckpt, write_ckpt
from shardwright.convert.safetensors_file import DTYPES
from shardwright.convert.tensors import LazyTensor
from shardwright.errors import UserError
from tests.convert.support import assert_same, assorted, cut, lazily, loaded
from tests.support import MakesAFolder

TENSORS = {"a": torch.arange(6.0).view(2, 3), "b": torch.ones(4).bfloat16(), "c": torch.arange(3)}
KINDS = {"model.safetensors": save_file, "pytorch_model.bin": torch.save}
each_kind = pytest.mark.parametrize("kind", KINDS)


def save_sharded(folder, kind, tensors=TENSORS):
    """Two shards and their index, by the formats' own libraries."""
    shards = [folder / kind.replace(".", f"-0000{number}-of-00002.") for number in (1, 2)]
    homes = {name: shards[number % 2] for number, name in enumerate(tensors)}
    for shard in shards:
        KINDS[kind]({name: tensors[name] for name in tensors if homes[name] == shard}, shard)
    index = folder / f"{kind}.index.json"
    index.write_text(json.dumps({"weight_map": {name: shard.name for name, shard in homes.items()}}, indent=1))
    return shards, index


@each_kind
@pytest.mark.parametrize("case", [str.lower, str.upper])
def test_one_file(tmp_path, kind, case):
    KINDS[kind](TENSORS, tmp_path / case(kind))
    (tmp_path / "training_args.bin").write_text("no weights")
    assert_same(loaded(read_weights(tmp_path)), TENSORS)


@each_kind
def test_shards_with_an_index_saved_on_windows_or_with_none(tmp_path, kind):
    _, index = save_sharded(tmp_path, kind)
    index.write_text(index.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert_same(loaded(read_weights(tmp_path)), TENSORS)
    index.unlink()
    assert_same(loaded(read_weights(tmp_path)), TENSORS)


def test_links_as_in_the_hub_cache_and_safetensors_before_pickles(tmp_path):
    save_sharded(tmp_path, "model.safetensors")
    files, snapshot = list(tmp_path.iterdir()), tmp_path / "snapshot"
    snapshot.mkdir()
    for file in files:
        (snapshot / file.name).symlink_to(file)
    torch.save({"other": torch.ones(1)}, snapshot / "pytorch_model.bin")
    assert_same(loaded(read_weights(snapshot)), TENSORS)


def test_pickled_views_and_parameters(tmp_path):
    tensors = assorted() | {"parameter": torch.nn.Parameter(torch.ones(2))}
    torch.save(tensors, tmp_path / "pytorch_model.bin")
    assert_same(loaded(read_weights(tmp_path)), tensors)


def test_pickled_tensors_of_every_dtype_and_with_attributes(tmp_path):
    # fp8 is left out, since it needs its scales. PyTorch saves it as it does the wide unsigned integers.
    dtypes = [dtype for dtype in DTYPES.values() if dtype != torch.float8_e4m3fn]
    tensors = {str(dtype): torch.arange(6).to(dtype)[2:] for dtype in dtypes}
    tensors |= {"marked": torch.ones(2), "marked parameter": torch.nn.Parameter(torch.ones(2))}
    tensors["marked"].note = tensors["marked parameter"].note = "kept by torch.save"
    torch.save(tensors, tmp_path / "pytorch_model.bin")
    assert_same(loaded(read_weights(tmp_path)), tensors)


@each_kind
@pytest.mark.parametrize("indexed", [True, False])
def test_a_truncated_or_missing_shard_is_named(tmp_path, kind, indexed):
    shards, index = save_sharded(tmp_path, kind)
    if not indexed:
        index.unlink()
    cut(shards[1], 3)
    with pytest.raises(UserError, match=f"{shards[1].name} is truncated"):
        read_weights(tmp_path)
    shards[1].unlink()
    with pytest.raises(UserError, match=f"lacks some of its weights.*\n  - {shards[1].name}"):
        read_weights(tmp_path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda homes: homes.pop("c"), "c is listed in no file, and found in model-00001"),
        (lambda homes: homes.update(d=homes["a"]), r"d is listed in model-00001\S*, and found in none"),
        (lambda homes: homes.update(c=homes["b"]), r"c is listed in model-00002\S*, and found in model-00001"),
        (lambda homes: homes.update(c="../c.safetensors"), r"names \.\./c\.safetensors, which is outside"),
        (lambda homes: homes.update(c=str(Path(homes["c"]).absolute())), "which is outside"),
        (lambda homes: homes.update(c=3), "has no weight_map"),
        (dict.clear, "has no weight_map"),
    ],
)
def test_a_wrong_index(tmp_path, monkeypatch, change, message):
    monkeypatch.chdir(tmp_path)
    _, index = save_sharded(tmp_path, "model.safetensors")
    content = json.loads(index.read_text())
    change(content["weight_map"])
    index.write_text(json.dumps(content))
    with pytest.raises(UserError, match=message):
        read_weights(tmp_path)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("README.md", "", "has no .safetensors or pytorch_model"),
        ("model.safetensors", "", "model.safetensors is truncated"),
        ("pytorch_model.bin", "version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("model.safetensors.index.json", '{"weight_map"', "index.json is not valid JSON"),
        ("model.safetensors.index.json", "[]", "does not hold a JSON object"),
    ],
)
def test_files_that_are_no_weights(tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(UserError, match=message):
        read_weights(tmp_path)


def test_two_models_in_one_folder(tmp_path):
    for name in ("one", "two"):
        save_file({"a": torch.ones(1)}, tmp_path / f"{name}.safetensors")
    with pytest.raises(UserError, match=r"a is in both one\.safetensors and two\.safetensors"):
        read_weights(tmp_path)


@each_kind
def test_quantized_weights_are_refused(tmp_path, kind):
    KINDS[kind]({"a": torch.ones(2).to(torch.float8_e5m2)}, tmp_path / kind)
    with pytest.raises(UserError, match=f"a in .*{kind} is .*quantized"):
        read_weights(tmp_path)


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ({"a": MakesAFolder()}, {}, "could run code"),
        (torch.nn.Linear(1, 1), {}, "could run code"),
        ({"a": torch.ones(2).to_sparse()}, {}, "sparse"),
        ({"model": TENSORS, "step": 1}, {}, "does not map names to tensors"),
        ({"a": torch.ones(1, device="meta")}, {}, "without data"),
        (TENSORS, {"_use_new_zipfile_serialization": False}, "before 1.6"),
    ],
)
def test_refused_pickles(tmp_path, monkeypatch, content, options, message):
    monkeypatch.chdir(tmp_path)
    torch.save(content, "pytorch_model.bin", **options)
    with pytest.raises(UserError, match=f"pytorch_model.bin .*{message}"):
        read_weights(tmp_path)
    assert not Path("made").exists()


def test_a_recompressed_pickle_is_refused(tmp_path):
    torch.save(TENSORS, tmp_path / "plain")
    with (
        zipfile.ZipFile(tmp_path / "plain") as plain,
        zipfile.ZipFile(tmp_path / "pytorch_model.bin", "w", zipfile.ZIP_DEFLATED) as packed,
    ):
        for name in plain.namelist():
            packed.writestr(name, plain.read(name))
    with pytest.raises(UserError, match="compressed after saving"):
        read_weights(tmp_path)


def test_what_fits_one_shard_has_no_index(tmp_path):
    write_weights(tmp_path, lazily(assorted()))
    assert [path.name for path in tmp_path.iterdir()] == ["model.safetensors"]
    assert_same(load_file(tmp_path / "model.safetensors"), assorted())
    with safe_open(tmp_path / "model.safetensors", "pt") as file:
        assert file.metadata() == {"format": "pt"}


def test_transformers_loads_our_shards(tmp_path):
    transformers = pytest.importorskip("transformers")
    config = transformers.LlamaConfig(
        vocab_size=200, hidden_size=16, intermediate_size=24, num_hidden_layers=2, num_attention_heads=2
    )
    tensors = transformers.LlamaForCausalLM(config).state_dict()
    write_weights(tmp_path, lazily(tensors), torch.bfloat16, shard_bytes=3000)

    shards = {path.name: load_file(path) for path in tmp_path.glob("*.safetensors")}
    assert len(shards) > 3
    assert all(len(shard) == 1 or sum(t.nbytes for t in shard.values()) <= 3000 for shard in shards.values())
    assert json.loads((tmp_path / "model.safetensors.index.json").read_text()) == {
        "metadata": {"total_size": sum(2 * tensor.numel() for tensor in tensors.values())},
        "weight_map": {name: file for file, shard in shards.items() for name in shard},
    }
    config.save_pretrained(tmp_path)
    model = transformers.LlamaForCausalLM.from_pretrained(tmp_path, dtype=torch.bfloat16)
    assert_same(model.state_dict(), {name: tensor.bfloat16() for name, tensor in tensors.items()})


def resident_file_bytes(folder):
    """How much of the files in `folder` this process has in memory by way of mappings."""
    pattern = rf"{re.escape(str(folder))}/.*\n(?:.*\n)*?Rss: +(\d+) kB"
    return 1024 * sum(map(int, re.findall(pattern, Path("/proc/self/smaps").read_text())))


@pytest.mark.skipif(not Path("/proc/self/smaps").exists(), reason="needs Linux")
@each_kind
def test_mapped_pages_do_not_pile_up(tmp_path, kind):
    size = 4 << 20
    KINDS[kind]({f"w{n}": torch.full([size // 4], float(n)) for n in range(12)}, tmp_path / kind)
    tensors, seen = read_weights(tmp_path), []
    assert resident_file_bytes(tmp_path) == 0

    def watched(lazy):
        def load():
            tensor = lazy.load()
            tensor.sum()
            seen.append(resident_file_bytes(tmp_path))
            return tensor

        return LazyTensor(lazy.shape, lazy.dtype, load)

    write_ckpt(tmp_path / "out.ckpt", {name: watched(lazy) for name, lazy in tensors.items()})
    assert max(seen) < 3 * size
    assert read_ckpt(tmp_path / "out.ckpt")["w11"].load().unique().tolist() == [11]
