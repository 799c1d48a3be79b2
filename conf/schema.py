"""Every config key with its type, range and default. docs/configuration.md says what each does."""

import math
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, Literal

from shardwright.conf.launch_schema import LauncherConfig, LoggerConfig
from shardwright.conf.model_schema import ModelConfig
from shardwright.conf.parse import Count, Natural, NonNegative, Positive, Probability, Rule, Share, number_range

DEFAULT_PRECISIONS: dict[str, Literal["fp32", "bf16"]] = {"cpu": "fp32", "gpu": "bf16"}
StepRange = Annotated[str, Rule(lambda text: bool(number_range(text)), "a range of steps, such as 100-110")]
Module = Annotated[str, Rule(lambda text: all(map(str.isidentifier, text.split("."))), "such as my.module")]


def round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit


def as_list(paths: str | list[str] | None) -> list[str]:
    return [paths] if isinstance(paths, str) else paths or []


@dataclass(frozen=True, kw_only=True)
class ParallelConfig:
    tensor: Count = 1
    pipeline: Count = 1
    virtual_pipeline: Count = 1
    context: Count = 1
    expert: Count = 1
    data: Count | None = None
    sequence: bool = False
    shard: Literal["optimizer", "full"] = "optimizer"
    shard_size: Count | None = None

    @property
    def replica_size(self) -> int:
        """The ranks that hold one copy of the model."""
        return self.tensor * self.pipeline * self.context

    @property
    def world_size(self) -> int:
        return self.replica_size * (self.data or self.expert)

    def replicas(self, of_experts: bool = False) -> int:
        """How many ranks apply the same weights to other tokens."""
        count = (self.data or self.expert) * self.context
        return count * self.tensor // self.expert if of_experts else count

    def shards(self, of_experts: bool = False) -> int:
        """Among how many of those the weights are sharded. For experts, that spans about the same ranks."""
        size = self.shard_size or self.replicas()
        return math.gcd(self.replicas(True), math.ceil(size * self.tensor / self.expert)) if of_experts else size


@dataclass(frozen=True, kw_only=True)
class DataConfig:
    path: str | list[str] | None = None
    weights: list[Positive] | None = None
    val_path: str | list[str] | None = None
    tokenizer: str | None = None
    text_field: str = "text"
    val_fraction: Probability = 0.05
    val_tokens: Count = 4_000_000
    cache_dir: str | None = None
    workers: Count = 8


@dataclass(frozen=True, kw_only=True)
class RetrievalConfig:
    path: str | None = None
    neighbors: Count = 2
    embedder: str | None = None
    index: str | None = None


@dataclass(frozen=True, kw_only=True)
class TrainConfig:
    steps: Count = 1000
    tokens: Count | None = None
    global_batch_size: Count = 8
    ramp_batch_size: Count | None = None
    ramp_steps: Count | None = None
    micro_batch_size: Count | None = None
    seq_length: Count = 128
    precision: Literal["fp32", "bf16", "fp16", "fp8"] | None = None
    kernels: Literal["torch", "apex"] = "torch"
    compile: bool | None = None
    deterministic: bool = False
    stop_at: Count | None = None
    skip_steps: list[Count | StepRange] | None = None
    max_nonfinite_steps: Count = 5
    on_spike: Literal["continue", "rollback"] = "continue"
    spike_steps: Count = 5
    max_rollbacks: Count = 3
    health_every: Natural = 100
    peak_tflops: Positive | None = None
    profile: Count | StepRange | None = None

    def skips(self, step: int) -> bool:
        return any(step in number_range(entry) for entry in self.skip_steps or ())

    def samples_through(self, step: int) -> int:
        """In the steps up to that one. A ramp adds `ramp_batch_size` at even intervals, last after `ramp_steps`."""
        unit = self.ramp_batch_size or self.global_batch_size
        rises = self.global_batch_size // unit - 1
        befores = (-(-rise * (self.ramp_steps or 0) // rises) for rise in range(1, rises + 1))
        return unit * (step + sum(max(step - before, 0) for before in befores))

    def samples_of(self, step: int, after: tuple[int, int]) -> range:
        """Their numbers, in a run that has had these settings `after` a step and a count of samples."""
        shift = after[1] - self.samples_through(after[0])
        return range(shift + self.samples_through(step - 1), shift + self.samples_through(step))


@dataclass(frozen=True, kw_only=True)
class StageLength:
    """What an entry of `stages` has beside the sections that it changes."""

    name: str | None = None
    steps: Count | None = None
    tokens: Count | None = None
    schedule_steps: Count | None = None


@dataclass(frozen=True, kw_only=True)
class ParameterGroup:
    pattern: str
    lr_scale: NonNegative | None = None
    weight_decay: NonNegative | None = None
    freeze: bool | None = None


@dataclass(frozen=True, kw_only=True)
class OptimConfig:
    name: str = "adamw"
    options: dict[str, Any] | None = None  # of that update rule
    groups: list[ParameterGroup] | None = None
    lr: NonNegative = 3e-4
    schedule: Literal["cosine", "linear", "constant", "wsd"] = "cosine"
    warmup_steps: Natural = 0
    min_lr_ratio: Share = 0.1
    decay_fraction: Share = 0.2
    decay_steps: Count | None = None
    weight_decay: NonNegative = 0.1
    decay_embeddings: bool = True
    beta1: Probability = 0.9
    beta2: Probability = 0.95
    eps: Positive = 1e-8
    clip_grad: NonNegative = 1.0
    z_loss: NonNegative = 0.0
    mup_base_width: Count | None = None


@dataclass(frozen=True, kw_only=True)
class EvalConfig:
    every: Count = 1000
    tasks: str | list[str] | None = None


@dataclass(frozen=True, kw_only=True)
class CheckpointConfig:
    every: Count = 1000
    keep: Count = 2
    milestone_every: Count | None = None
    background: bool = True

    def is_milestone(self, step: int) -> bool:
        return self.milestone_every is not None and step % self.milestone_every == 0


@dataclass(frozen=True, kw_only=True)
class RunConfig:
    name: str | None = None
    dir: str | None = None
    allow_changes: bool = False
    device: Literal["cpu", "gpu"] | None = None
    timeout: Count = 600
    stop_margin: Count = 300


@dataclass(frozen=True, kw_only=True)
class Config:
    seed: Natural = 0
    plugins: list[Module] | None = None
    recipe: str = "pretrain"
    recipe_options: dict[str, Any] | None = None
    init_from: str | None = None
    resume_from: str | None = None
    run: RunConfig = field(default_factory=RunConfig)
    model: ModelConfig
    parallel: ParallelConfig = field(default_factory=ParallelConfig)
    data: DataConfig = field(default_factory=DataConfig)
    retrieval: RetrievalConfig = field(default_factory=RetrievalConfig)
    train: TrainConfig = field(default_factory=TrainConfig)
    optim: OptimConfig = field(default_factory=OptimConfig)
    stages: list[dict[str, Any]] | None = None  # see stages.py
    eval: EvalConfig = field(default_factory=EvalConfig)
    checkpoint: CheckpointConfig = field(default_factory=CheckpointConfig)
    logger: LoggerConfig = field(default_factory=LoggerConfig)
    launcher: LauncherConfig = field(default_factory=LauncherConfig)


def with_sizes(config: Config, vocab_size: int | None, positions: int | None = None) -> Config:
    """With these where the model leaves them open. Learned positions are by default as many as a sequence has."""
    model = replace(config.model, vocab_size=config.model.vocab_size or vocab_size)
    if model.position_embedding_type == "learned_absolute" and model.max_position_embeddings is None:
        model = replace(model, max_position_embeddings=positions or config.train.seq_length)
    return replace(config, model=model)
