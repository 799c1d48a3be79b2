"""A Git LFS pointer and a full disk are named, whatever the format."""

import resource
from pathlib import Path

import pytest

from shardwright.convert.mindspore_ckpt import read_ckpt
from shardwright.errors import UserError

POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'a' * 64}\nsize 123456\n"


@pytest.mark.parametrize(
    ("target", "names"),
    [
        ("hf", ["model.safetensors"]),
        ("shardwright", ["__0_0.distcp", ".metadata"]),
        ("megatron", ["release/__0_0.distcp", "release/.metadata", "release/common.pt"]),
    ],
)
def test_a_git_lfs_pointer_in_place_of_weights_is_named(original, convert, refused, target, names):
    convert(original("mixtral"), "model", target, *(["--no-verify"] if target == "hf" else []))
    for name in names:
        path = Path("model", name)
        content = path.read_bytes()
        path.write_text(POINTER)
        assert f"{path} is a Git LFS pointer" in refused("model")
        path.write_bytes(content)


def test_a_git_lfs_pointer_in_place_of_a_ckpt_is_named(tmp_path):
    (tmp_path / "model.ckpt").write_text(POINTER)
    with pytest.raises(UserError, match=r"model\.ckpt is a Git LFS pointer"):
        read_ckpt(tmp_path / "model.ckpt")


@pytest.mark.parametrize(
    ("target", "name"),
    [
        ("hf", "model.safetensors"),
        ("shardwright", "__0_0.distcp"),
        ("megatron", "release/__0_0.distcp"),
        ("gguf", "out.ckpt"),
    ],
)
def test_a_write_that_the_file_system_refuses_names_the_file(original, refused, target, name):
    source = original("mixtral" if target == "gguf" else "gpt2")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))  # Like a full disk, this gives an error no file.
    try:
        message = refused(source, target)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "File too large" in message and f"/{name}'" in message
