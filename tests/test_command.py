"""What all commands share: the version, and the message for a full disk."""

from importlib.metadata import version
from pathlib import Path

import pytest

from shardwright.__main__ import main


def test_the_version(call):
    assert call(main, "--version") == (0, f"shardwright {version('shardwright')}\n", "")


@pytest.mark.parametrize(
    ("link", "named"), [("00000-00000.tar", "00000-00000.tar"), (".manifest.json.partial", "manifest.json")]
)
def test_a_full_disk_is_named_by_its_file(call, text, tokenizer, monkeypatch, link, named):
    """Writes to /dev/full fail as they do on a full disk."""
    real_open = Path.open

    def open_on_full_disk(path, *args, **options):
        if path.name == link:
            path.symlink_to("/dev/full")
        return real_open(path, *args, **options)

    monkeypatch.setattr(Path, "open", open_on_full_disk)
    result = call(main, "prepare", text, "--out", "out", "--tokenizer", tokenizer)
    assert result.code == 1
    assert f"No space left on device: 'out/{named}'. Free some space" in result.err
