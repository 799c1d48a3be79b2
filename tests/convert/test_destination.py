"""Where a conversion writes, and what it never removes."""

from pathlib import Path

import pytest

from shardwright.convert import find, targets
from shardwright.stored.checkpoint import open_checkpoint
from shardwright.tools import average, convert_qwen_vl, report
from shardwright.tools import convert as convert_tool


def test_overwrite_spares_the_source_s_files_but_not_an_export_among_them(own_copy, convert, refused):
    weights = own_copy("llama") / "model.safetensors"
    before = weights.read_bytes()
    assert "would remove the source" in refused(weights.parent, "gguf", "--overwrite", destination=weights)
    assert weights.read_bytes() == before
    Path("notes").write_text("mine")
    assert "only a GGUF or .ckpt file" in refused(weights.parent, "gguf", "--overwrite", destination="notes")
    convert(weights.parent, "model/small", "gguf")
    size = Path("model/small").stat().st_size
    convert(weights.parent, "model/small", "gguf", "--overwrite", "--dtype=f32")
    assert Path("model/small").stat().st_size > size


def test_overwrite_spares_optimizer_state_and_git(original, own_copy, trained, refused):
    trained("run", "train.steps=1")
    step = "run/checkpoints/step_00000001"
    assert "with optimizer state" in refused(original("llama"), "hf", "--overwrite", destination=step)
    (own_copy("gpt2") / ".git").mkdir()
    assert "model/.git" in refused(original("llama"), "hf", "--overwrite", destination="model")


def test_a_wrong_destination_is_refused_before_any_work(original, refused, monkeypatch):
    monkeypatch.setattr(targets, "_WRITERS", {})
    source = original("llama")
    Path("file").touch()
    Path("empty").mkdir()
    assert "with --overwrite" in refused(source, "gguf", destination="file")
    assert "file is a file, and this format is a folder" in refused(source, "hf", "--overwrite", destination="file")
    assert "empty is a folder, and this format is a file" in refused(source, "gguf", destination="empty")
    assert "file is a file, so it cannot hold out" in refused(source, "hf", destination="file/deep/out")


@pytest.mark.parametrize(
    ("tool", "arguments"),
    [
        (convert_tool, "run URL --to hf"),
        (average, "run other --out URL"),
        (report, "run --out URL"),
        (convert_qwen_vl, "--torch_ckpt_dir model --mindspore_ckpt_path URL"),
        (convert_qwen_vl, "--reverse --torch_ckpt_dir URL"),
    ],
    ids=range(5),
)
def test_a_url_with_a_password_is_no_destination(call, tool, arguments):
    result = call(tool.main, *arguments.replace("URL", "s3://me:secret@bucket/a").split())
    assert result.code == 2
    assert ("must be a path on disk" if tool is convert_qwen_vl else "has a password") in result.err
    assert "secret" not in result.err
    assert list(Path().iterdir()) == []


def test_a_name_may_be_converted_into_a_folder_of_its_owner(original, convert, monkeypatch):
    monkeypatch.setattr(find, "download", lambda name, revision: {"owner/model": original("llama")}[name])
    convert("owner/model", "owner/ours", "shardwright")
    assert open_checkpoint(Path("owner/ours")).config.init_from == "owner/model"
