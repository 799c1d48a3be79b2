"""Finding again the weights that a run has pinned: a teacher, or LoRA's base. Nothing here imports torch."""

from shardwright.conf.model_schema import PinnedWeights
from shardwright.convert.digest import weights_digest
from shardwright.convert.find import find_weights, is_foreign
from shardwright.convert.hub import download, revision_of
from shardwright.convert.lineage import run_folder_of
from shardwright.errors import UserError
from shardwright.store.url_path import AnyPath, path_of
from shardwright.stored.checkpoint import Checkpoint, open_checkpoint

BASE_LINK = "base"  # A user puts a base that has moved into a run folder or a checkpoint, under this name.


def pin(source: str, path: AnyPath) -> PinnedWeights:
    """Record the weights that lie in `path`, which is what `source` stands for now."""
    return PinnedWeights(source=source, path=str(path), digest=weights_digest(path))


def find_again(pinned: PinnedWeights) -> AnyPath | None:
    """Return the folder that the weights were pinned in, or None if it is gone. The caller compares their digest."""
    path = path_of(pinned.path)
    if path.exists():
        return path
    revision = revision_of(path)
    if revision and pinned.source != pinned.path:  # This machine's cache lacks a model from Hugging Face.
        return download(pinned.source, revision)
    return None


def folders_read_for(path: AnyPath) -> list[AnyPath]:
    """Return the folder of a model, and with LoRA's adapters also that of their base, and of its base in turn."""
    checkpoint = None if is_foreign(path) else open_checkpoint(path)
    return [path, *folders_read_for(find_base(checkpoint))] if checkpoint and checkpoint.config.base else [path]


def find_base(checkpoint: Checkpoint, source: str | None = None) -> AnyPath:
    """Return the folder of the base that a LoRA checkpoint was trained on, and refuse any other weights.

    The user may say where it is now, with `source` or with a link.
    """
    pinned = checkpoint.config.base
    assert pinned is not None
    link = (run_folder_of(checkpoint) or checkpoint.path) / BASE_LINK
    advice = f"Put that model, or a link to it, at {link}."
    if source is None and link.exists():
        source = str(link)
    path = find_weights(source).path if source else find_again(pinned)
    if path is None:
        raise UserError(
            f"{checkpoint.path} holds only LoRA adapters, and their base is gone from {pinned.path}. {advice}"
        )
    if weights_digest(path) != pinned.digest:
        raise UserError(
            f"{path} has other weights than the base that the LoRA adapters in {checkpoint.path} were trained on, "
            f"which was in {pinned.path}. {advice}"
        )
    return path
