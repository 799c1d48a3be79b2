"""A checkpoint's folder and description. Nothing here imports torch."""

import re
import shutil
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path

from shardwright.conf.schema import Config
from shardwright.conf.stages import stage_ends
from shardwright.data.blend import Blend
from shardwright.data.dataset import Source
from shardwright.data.rules import DataRules
from shardwright.data.tokenizer import Tokenizer, load_tokenizer
from shardwright.errors import UserError
from shardwright.files import parse_versioned, sync, write_json
from shardwright.stored.extras import Extras
from shardwright.stored.migrations.checkpoints import rules_of_checkpoint, upgrade_description
from shardwright.stored.migrations.configs import stored_config

FORMAT = "shardwright checkpoint"
VERSION = 3
DESCRIPTION = "checkpoint.json"
FOLDER = "checkpoints"  # This lies within a run's folder.
KEEP = "KEEP"  # A checkpoint with this file is never pruned, whatever the settings become.


@dataclass
class Counters:
    """All of a run's state that is not a tensor."""

    step: int = 0
    samples: int = 0
    tokens: int = 0  # This counts only the tokens that have been trained on.
    updates: int = 0  # Adam's own count, which a skipped step does not advance
    nonfinite: int = 0  # This counts the steps whose gradient was not finite.
    nonfinite_in_a_row: int = 0
    loss_scale: float | None = None  # Only fp16 training has a loss scale.
    first_loss: float = 0.0
    usual_loss: float | None = None  # Divergence is judged against this running mean of the healthy losses.
    proven: int = 0  # This is the last good step: that of the newest checkpoint whose weights have been seen to work.
    # The learning-rate schedule keeps these two. Without `lr_start`, the earlier stages ended as they were planned.
    lr_anchor: tuple[int, float] | None = None
    lr_start: float | None = None
    # The detector of loss spikes keeps these three.
    steady_loss: tuple[int, float, float, float] | None = None
    spiking: int = 0
    spike_start: int = 0


@dataclass(frozen=True)
class Checkpoint:
    """The description of a checkpoint. All fields but `path` are stored in its checkpoint.json."""

    path: Path
    config: Config
    counters: Counters
    data: dict[str, str]  # These are digests of the training and the validation data.
    has_optimizer: bool = True
    family: str | None = None  # An imported checkpoint names its model family here.
    blend: Blend | None = None  # An imported checkpoint has none.
    validation: list[Source] = field(default_factory=list)
    extras: Extras = field(default_factory=Extras)

    @property
    def known(self) -> list[Source]:
        """All sources that the run has trained on."""
        return self.blend.known if self.blend else []

    @property
    def data_rules(self) -> DataRules:
        """The rules by which the run that wrote this checkpoint read a source that was new to it."""
        return rules_of_checkpoint(self.blend)

    def load_tokenizer(self) -> Tokenizer:
        """Load the tokenizer. After training, it starts a prompt as training started documents, and appends nothing."""
        tokenizer = load_tokenizer(str(self.path))
        if not self.counters.step:
            return tokenizer
        return tokenizer.with_start(tokenizer.start_ids if self.data_rules.frames_documents else [])


def step_path(run: Path, step: int) -> Path:
    return run / FOLDER / f"step_{step:08}"


def diverged_path(run: Path, step: int) -> Path:
    """Return where a diverged run keeps its last weights. Only a command that names this folder loads them."""
    return run / FOLDER / f"step_{step:08}_diverged"


def clear_diverged(run: Path) -> None:
    """Remove the weights that earlier attempts of the run saved when they diverged."""
    for path in (run / FOLDER).glob("step_*_diverged"):
        path.rename(unpublished(path))
    clear_unpublished(run)


def list_checkpoints(run: Path) -> list[Path]:
    """List the complete checkpoints of a run, oldest first."""
    paths = [path for path in (run / FOLDER).glob("step_*") if re.fullmatch(r"step_\d+", path.name)]
    return sorted(paths, key=lambda path: int(path.name.removeprefix("step_")))


def open_checkpoint(path: Path) -> Checkpoint:
    """Read the description of the checkpoint at `path`. A run folder stands for its newest checkpoint."""
    path = (list_checkpoints(path) or [path])[-1]
    file = path / DESCRIPTION
    if not file.is_file():
        raise UserError(f"there is no checkpoint at {path}. Give a run folder, or one of its {FOLDER}/step_*.")
    stored = upgrade_description(parse_versioned(file.read_bytes(), file, FORMAT, VERSION))
    try:
        return Checkpoint(
            path=path,
            config=stored_config(stored["config"]),
            counters=Counters(**stored["counters"]),
            data=stored["data"],
            has_optimizer=stored["has_optimizer"],
            family=stored["family"],
            blend=Blend.parse(stored["blend"]) if stored["blend"] else None,
            validation=[Source.parse(source) for source in stored["validation"]],
            extras=Extras(**stored["extras"]),
        )
    except (KeyError, TypeError, UserError) as error:
        raise UserError(f"{file} is damaged, or from a later release: {error}") from None


def unpublished(path: Path) -> Path:
    """Return the hidden path that a checkpoint has while it is being written or removed."""
    return path.with_name(f".{path.name}.partial")


def clear_unpublished(run: Path) -> None:
    """Remove the run's half-written and half-removed checkpoints, as far as that is possible.

    NFS keeps a file that someone is reading, and that must not end the run.
    """
    for path in (run / FOLDER).glob(".step_*.partial"):
        if path.is_symlink():  # The user has moved the checkpoint itself elsewhere, and there it stays.
            path.unlink()
        shutil.rmtree(path, ignore_errors=True)


def describe(checkpoint: Checkpoint, tokenizer: Tokenizer, folder: Path) -> None:
    """Write all that a checkpoint holds beside its tensors."""
    tokenizer.save(folder)
    description = {key: value for key, value in asdict(checkpoint).items() if key != "path"}
    write_json(folder / DESCRIPTION, {"format": FORMAT, "version": VERSION, **description})


def publish(checkpoint: Checkpoint, tokenizer: Tokenizer) -> None:
    """Complete the unpublished folder, whose tensors are durable, and make it appear by one rename."""
    partial = unpublished(checkpoint.path)
    describe(checkpoint, tokenizer, partial)
    if checkpoint.config.checkpoint.is_milestone(checkpoint.counters.step):
        (partial / KEEP).touch()
    sync(partial)
    partial.rename(checkpoint.path)
    sync(checkpoint.path.parent)


def prune(run: Path, keep: int, proven: int = 0) -> None:
    """Remove old checkpoints.

    These stay: the newest `keep`, that of the last good step `proven`, milestones, and those at which the run or a
    stage has ended.
    """
    for path in list_checkpoints(run)[:-keep]:
        if not ((path / KEEP).exists() or path == step_path(run, proven) or _ends_a_stage(path)):
            # Renaming first ensures that a kill leaves no half-removed folder under a checkpoint's name.
            path.rename(unpublished(path))
    clear_unpublished(run)


def _ends_a_stage(path: Path) -> bool:
    with suppress(UserError):
        checkpoint = open_checkpoint(path)
        return checkpoint.counters.step in stage_ends(checkpoint.config)
    return False
