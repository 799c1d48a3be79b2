"""A checkpoint's folder and its description, checkpoint.json. Nothing here imports torch.

A checkpoint is written to a hidden folder, and is published by renaming that folder, so a visible one is complete.
training/tensor_store.py reads and writes the tensors.
"""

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
    """The state of the training loop that is not a tensor. The field names are stored in checkpoint.json."""

    step: int = 0
    samples: int = 0
    tokens: int = 0  # This counts only the tokens that have been trained on.
    updates: int = 0  # This is the optimizer's step count, which a skipped step does not advance.
    nonfinite: int = 0  # This counts the steps whose gradient was not finite.
    nonfinite_in_a_row: int = 0
    loss_scale: float | None = None  # Only fp16 training has a loss scale.
    first_loss: float = 0.0
    usual_loss: float | None = None  # Divergence is judged against this running mean of the healthy losses.
    proven: int = 0  # This is the last good step: that of the newest checkpoint whose weights have been seen to work.
    # These are the `anchor` and `start_rate` of the learning-rate `Schedule`. If `lr_start` is None, the schedule
    # starts at the rate at which the previous stage was planned to end.
    lr_anchor: tuple[int, float] | None = None
    lr_start: float | None = None
    # `DivergenceDetector` keeps these: the running statistics of the loss outside spikes, the number of steps that the
    # current spike has lasted, and that spike's first step.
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
        """The version of the rules for reading data that this checkpoint's run applied to any new source."""
        return rules_of_checkpoint(self.blend)

    def load_tokenizer(self) -> Tokenizer:
        """Load the checkpoint's tokenizer.

        If the model was trained here, the tokenizer starts a prompt with the tokens that started each training
        document, such as BOS, and appends nothing. At step 0, as in an imported model, it is left as it is.
        """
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

    Errors are ignored, because on NFS a folder cannot be removed while someone reads a file in it.
    """
    for path in (run / FOLDER).glob(".step_*.partial"):
        if path.is_symlink():  # The user has moved the checkpoint itself elsewhere, and there it stays.
            path.unlink()
        shutil.rmtree(path, ignore_errors=True)


def write_description(checkpoint: Checkpoint, tokenizer: Tokenizer, folder: Path) -> None:
    """Write checkpoint.json and the tokenizer, which are all that a checkpoint holds beside its tensors."""
    tokenizer.save(folder)
    description = {key: value for key, value in asdict(checkpoint).items() if key != "path"}
    write_json(folder / DESCRIPTION, {"format": FORMAT, "version": VERSION, **description})


def publish(checkpoint: Checkpoint, tokenizer: Tokenizer) -> None:
    """Add the description to the hidden folder, and rename that atomically. Its tensors must be on disk already."""
    partial = unpublished(checkpoint.path)
    write_description(checkpoint, tokenizer, partial)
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


def is_prunable(path: Path) -> bool:
    """Tell whether `path` is a checkpoint that its run may remove once it has newer ones."""
    is_in_a_run = path.parent.name == FOLDER and (path / DESCRIPTION).exists()
    return is_in_a_run and not (path / KEEP).exists() and not _ends_a_stage(path)


def _ends_a_stage(path: Path) -> bool:
    with suppress(UserError):
        checkpoint = open_checkpoint(path)
        return checkpoint.counters.step in stage_ends(checkpoint.config)
    return False
