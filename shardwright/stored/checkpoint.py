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
from shardwright.data.tokenizer import Tokenizer, load_tokenizer
from shardwright.errors import UserError
from shardwright.files import parse_versioned, sync, write_json
from shardwright.stored.extras import Extras
from shardwright.stored.migrations.configs import stored_config
from shardwright.urls import set_secrets_aside

FORMAT, VERSION, DESCRIPTION = "shardwright checkpoint", 3, "checkpoint.json"
FOLDER = "checkpoints"  # of a run
KEEP = "KEEP"  # a checkpoint with this file is never pruned, whatever the settings become


@dataclass
class Counters:
    """All of a run's state that is not a tensor."""

    step: int = 0
    samples: int = 0
    tokens: int = 0  # trained on
    updates: int = 0  # Adam's own count, which a skipped step does not advance
    nonfinite: int = 0
    nonfinite_in_a_row: int = 0
    loss_scale: float | None = None  # in fp16
    first_loss: float = 0.0
    usual_loss: float | None = None  # see `Health`
    proven: int = 0  # the step of the run's newest checkpoint whose weights have been seen to work
    lr_anchor: tuple[int, float] | None = None  # see `Schedule`, as for the next
    lr_start: float | None = None  # without it, the earlier stages have ended as they were planned
    steady_loss: tuple[int, float, float, float] | None = None  # see `note_loss`, as for the next two
    spiking: int = 0
    spike_start: int = 0


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    config: Config
    counters: Counters
    data: dict[str, str]  # the identities of the training and the validation data
    has_optimizer: bool = True
    family: str | None = None  # that it was imported from
    blend: Blend | None = None  # of a trained one. Version 1 has neither this nor what follows
    validation: list[Source] = field(default_factory=list)
    extras: Extras = field(default_factory=Extras)

    @property
    def known(self) -> list[Source]:
        """All that its run has trained on."""
        return self.blend.known if self.blend else []

    def load_tokenizer(self) -> Tokenizer:
        """It gives a prompt the start that training has given documents, which in version 1 was none, and no end."""
        tokenizer = load_tokenizer(str(self.path))
        return tokenizer.with_start(tokenizer.start_ids if self.blend else []) if self.counters.step else tokenizer


def step_path(run: Path, step: int) -> Path:
    return run / FOLDER / f"step_{step:08}"


def diverged_path(run: Path, step: int) -> Path:
    """Where a failed run keeps its last weights. Only a command that names this folder takes them."""
    return run / FOLDER / f"step_{step:08}_diverged"


def clear_diverged(run: Path) -> None:
    for path in (run / FOLDER).glob("step_*_diverged"):
        path.rename(unpublished(path))
    clear_unpublished(run)


def list_checkpoints(run: Path) -> list[Path]:
    """The whole checkpoints of a run, oldest first."""
    paths = [path for path in (run / FOLDER).glob("step_*") if re.fullmatch(r"step_\d+", path.name)]
    return sorted(paths, key=lambda path: int(path.name.removeprefix("step_")))


def open_checkpoint(path: Path) -> Checkpoint:
    """The checkpoint at `path`. A run folder means its newest one."""
    path = (list_checkpoints(path) or [path])[-1]
    file = path / DESCRIPTION
    if not file.is_file():
        raise UserError(f"there is no checkpoint at {path}. Give a run folder, or one of its {FOLDER}/step_*.")
    stored = set_secrets_aside(parse_versioned(file.read_bytes(), file, FORMAT, VERSION), is_stored=True)
    try:
        config, counters = stored_config(stored["config"]), Counters(**stored["counters"])
        return Checkpoint(
            path,
            config,
            counters,
            stored["data"],
            stored.get("has_optimizer", True),
            stored.get("family"),
            Blend.parse(stored["blend"]) if stored.get("blend") else None,
            [Source(**source) for source in stored.get("validation", [])],
            Extras(**stored.get("extras", {})),
        )
    except (KeyError, TypeError, UserError) as error:
        raise UserError(f"{file} is damaged, or from a later release: {error}") from None


def unpublished(path: Path) -> Path:
    """Where a checkpoint lies while it is being written or removed."""
    return path.with_name(f".{path.name}.partial")


def clear_unpublished(run: Path) -> None:
    """As far as it can be: NFS keeps a file that someone is reading, and that must not end the run."""
    for path in (run / FOLDER).glob(".step_*.partial"):
        if path.is_symlink():  # to a checkpoint that the user has moved, and that stays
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
    """All but the newest, the one of step `proven`, milestones, and those at which the run or a stage has ended."""
    for path in list_checkpoints(run)[:-keep]:
        if not ((path / KEEP).exists() or path == step_path(run, proven) or _is_finished(path)):
            path.rename(unpublished(path))  # so that a kill leaves no half of it under a checkpoint's name
    clear_unpublished(run)


def _is_finished(path: Path) -> bool:
    with suppress(UserError):
        checkpoint = open_checkpoint(path)
        return checkpoint.counters.step in stage_ends(checkpoint.config)
    return False
