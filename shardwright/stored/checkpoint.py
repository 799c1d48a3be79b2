"""A checkpoint's folder and its description, checkpoint.json. Nothing here imports torch.

A checkpoint counts only once its store has published it, so one that is listed is complete.
training/tensor_store.py reads and writes the tensors.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, field

from shardwright.conf.schema import Config
from shardwright.conf.stages import stage_ends
from shardwright.data.blend import Blend
from shardwright.data.dataset import Source
from shardwright.data.rules import DataRules
from shardwright.data.tokenizer import Tokenizer, load_tokenizer
from shardwright.errors import UserError
from shardwright.files import parse_versioned, write_json
from shardwright.store.folders import FolderKind, Store, store_of
from shardwright.store.url_path import AnyPath
from shardwright.stored.extras import Extras
from shardwright.stored.migrations.checkpoints import rules_of_checkpoint, upgrade_description
from shardwright.stored.migrations.configs import stored_config

FORMAT = "shardwright checkpoint"
VERSION = 3
DESCRIPTION = "checkpoint.json"
FOLDER = "checkpoints"  # This lies within a run's folder.
KEEP = "KEEP"  # A checkpoint with this file is never pruned, whatever the settings become.
_KIND = FolderKind(
    head=DESCRIPTION,
    own_files=re.compile(rf"__\w+\.distcp|\.metadata|tokenizer(_config)?\.json|{KEEP}"),
)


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

    path: AnyPath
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


def checkpoint_store(folder: AnyPath) -> Store:
    """Return the store of a folder that holds checkpoints."""
    return store_of(folder, _KIND)


def step_path(run: AnyPath, step: int) -> AnyPath:
    return run / FOLDER / f"step_{step:08}"


def diverged_path(run: AnyPath, step: int) -> AnyPath:
    """Return where a diverged run keeps its last weights. Only a command that names this folder loads them."""
    return run / FOLDER / f"step_{step:08}_diverged"


def clear_diverged(run: AnyPath, confirm_claim: Callable[[], None]) -> None:
    """Remove the weights that earlier attempts of the run saved when they diverged."""
    for path in (run / FOLDER).glob("step_*_diverged"):
        withdraw(path)
    clear_unpublished(run, confirm_claim)


def list_checkpoints(run: AnyPath) -> list[AnyPath]:
    """List the complete checkpoints of a run, oldest first."""
    return list(_newest_first(run))[::-1]


def newest_checkpoint(run: AnyPath) -> AnyPath | None:
    return next(_newest_first(run), None)


def _newest_first(run: AnyPath) -> Iterator[AnyPath]:
    store = checkpoint_store(run / FOLDER)
    names = [path.name for path in (run / FOLDER).glob("step_*") if re.fullmatch(r"step_\d+", path.name)]
    names.sort(key=lambda name: int(name.removeprefix("step_")), reverse=True)
    return (run / FOLDER / name for name in names if store.is_published(name))


def open_checkpoint(path: AnyPath) -> Checkpoint:
    """Read the description of the checkpoint at `path`. A run folder stands for its newest checkpoint."""
    path = newest_checkpoint(path) or path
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


def unpublished(path: AnyPath) -> AnyPath:
    """Return the folder into which a checkpoint's files are written until it is published."""
    return checkpoint_store(path.parent).workplace(path.name)


def begin(path: AnyPath) -> None:
    """Prepare to write the checkpoint at `path`."""
    checkpoint_store(path.parent).begin(path.name)


def withdraw(path: AnyPath) -> None:
    """Make a checkpoint count no more, at one stroke. `clear_unpublished` then removes its files."""
    checkpoint_store(path.parent).withdraw(path.name)


def clear_unpublished(run: AnyPath, confirm_claim: Callable[[], None]) -> None:
    """Remove the run's half-written and half-removed checkpoints."""
    checkpoint_store(run / FOLDER).clear_unpublished(confirm_claim)


def write_description(checkpoint: Checkpoint, folder: AnyPath) -> None:
    description = {key: value for key, value in asdict(checkpoint).items() if key != "path"}
    write_json(folder / DESCRIPTION, {"format": FORMAT, "version": VERSION, **description})


def publish(checkpoint: Checkpoint, tokenizer: Tokenizer, confirm_claim: Callable[[], None] = lambda: None) -> None:
    """Add the tokenizer and the description to a checkpoint whose tensors have been written, and make it count.

    `confirm_claim` raises an error if this process is no longer the run's writer.
    """
    folder = unpublished(checkpoint.path)
    tokenizer.save(folder)
    if checkpoint.config.checkpoint.is_milestone(checkpoint.counters.step):
        (folder / KEEP).touch()
    confirm_claim()
    write_description(checkpoint, folder)
    checkpoint_store(checkpoint.path.parent).publish(checkpoint.path.name)


def prune(run: AnyPath, keep: int, proven: int = 0, confirm_claim: Callable[[], None] = lambda: None) -> None:
    """Remove old checkpoints.

    These stay: the newest `keep`, that of the last good step `proven`, milestones, and those at which the run or a
    stage has ended.
    """
    for path in list_checkpoints(run)[:-keep]:
        if not ((path / KEEP).exists() or path == step_path(run, proven) or _ends_a_stage(path)):
            confirm_claim()
            withdraw(path)
    clear_unpublished(run, confirm_claim)


def is_prunable(path: AnyPath) -> bool:
    """Tell whether `path` is a checkpoint that its run may remove once it has newer ones."""
    is_in_a_run = path.parent.name == FOLDER and (path / DESCRIPTION).exists()
    return is_in_a_run and not (path / KEEP).exists() and not _ends_a_stage(path)


def _ends_a_stage(path: AnyPath) -> bool:
    with suppress(UserError):
        checkpoint = open_checkpoint(path)
        return checkpoint.counters.step in stage_ends(checkpoint.config)
    return False
