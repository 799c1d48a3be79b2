"""Every config key with its type, range, default and description. `make reference` renders the descriptions."""

import math
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, Literal

from shardwright.conf.launch_schema import LauncherConfig, LoggerConfig
from shardwright.conf.model_schema import Companion, ModelConfig, PinnedWeights
from shardwright.conf.parse import Constraint, Count, Natural, NonNegative, Positive, Probability, Share, number_range

DEFAULT_PRECISIONS: dict[str, Literal["fp32", "bf16"]] = {"cpu": "fp32", "gpu": "bf16"}
StepRange = Annotated[str, Constraint(lambda text: bool(number_range(text)), "a range of steps, such as 100-110")]
Module = Annotated[str, Constraint(lambda text: all(map(str.isidentifier, text.split("."))), "such as my.module")]


def round_up(size: int, unit: int) -> int:
    """Round `size` up to a multiple of `unit`."""
    return -(-size // unit) * unit


def as_list(paths: str | list[str] | None) -> list[str]:
    """Return the value of a key that takes one path, several or none as a list."""
    return [paths] if isinstance(paths, str) else paths or []


@dataclass(frozen=True, kw_only=True)
class ParallelConfig:
    """The `parallel` section: the layout of a run's ranks."""

    tensor: Count = 1
    """Tensor parallelism (TP): splits each layer's heads and MLP width, and the vocabulary. It must divide the heads,
    the query groups and the MLP width."""
    pipeline: Count = 1
    """Pipeline parallelism (PP), with the 1F1B schedule. Stages are balanced by FLOPs, so the layers need not divide
    evenly, but each stage needs at least one."""
    virtual_pipeline: Count = 1
    """The number of pipeline stages on each rank (interleaved 1F1B). `parallel.pipeline` must then divide the number of
    micro-batches of a data-parallel rank."""
    context: Count = 1
    """Context parallelism (CP): splits the sequence. Around attention, an all-to-all gives each rank the whole sequence
    for some of the heads. It must divide the sequence length and a tensor-parallel rank's heads. Key-value heads are
    repeated where there are too few."""
    expert: Count = 1
    """Expert parallelism (EP): splits the experts of an MoE layer among data-parallel ranks, so it adds no ranks. It
    must divide the number of experts and `parallel.data`."""
    data: Count | None = None
    """Data parallelism (DP). By default it fills the GPUs, or the ranks that torchrun or srun started. Otherwise it
    equals `parallel.expert`. The global batch size must be a multiple of the micro-batch size times this."""
    sequence: bool = False
    """Sequence parallelism (SP): also splits the norms and the residual stream among the tensor-parallel ranks. It
    needs `parallel.tensor` above 1, and tensor × context must divide the sequence length."""
    shard: Literal["optimizer", "full"] = "optimizer"
    """What is sharded among the data- and context-parallel ranks. `optimizer` is ZeRO-1, like Megatron-LM's distributed
    optimizer. `full` is FSDP (ZeRO-3), which also shards weights and gradients. See docs/parallelism.md#fsdp."""
    shard_size: Count | None = None
    """HSDP: with `parallel.shard=full`, shard within groups of this many ranks, such as a node, and all-reduce across
    the groups once a step. It must divide data × context. Experts are sharded over about the same ranks."""

    @property
    def replica_size(self) -> int:
        """The number of ranks that hold one copy of the model."""
        return self.tensor * self.pipeline * self.context

    @property
    def world_size(self) -> int:
        return self.replica_size * (self.data or self.expert)

    def replicas(self, of_experts: bool = False) -> int:
        """Return how many ranks apply the same weights, dense or expert, to different tokens."""
        count = (self.data or self.expert) * self.context
        return count * self.tensor // self.expert if of_experts else count

    def shards(self, of_experts: bool = False) -> int:
        """Return among how many replicas the weights are sharded. Experts are sharded over about the same ranks."""
        size = self.shard_size or self.replicas()
        if not of_experts:
            return size
        return math.gcd(self.replicas(of_experts=True), math.ceil(size * self.tensor / self.expert))


@dataclass(frozen=True, kw_only=True)
class DataConfig:
    """The `data` section: the training and validation data."""

    path: str | list[str] | None = None
    """The training data: a prepared corpus, Megatron `.bin/.idx` files or raw text, on disk or at a URL. A list is a
    blend. Without it, a run trains on the source of Python's standard library. See docs/data.md#sources."""
    weights: list[Positive] | None = None
    """Each source's share of the samples, when `data.path` is a list. The default is by size."""
    val_path: str | list[str] | None = None
    """One source or a list to validate on, in place of text that is held out of `data.path`."""
    tokenizer: str | None = None
    """A Hugging Face name, a tokenizer's file, or a folder that has one (docs/tokenizers.md). The default is the
    checkpoint's tokenizer, and then that of the first prepared source or of `retrieval.path`. Failing those, the run
    trains a BPE of `model.vocab_size` (or 2,048) tokens on its raw text."""
    add_tokens: str | list[str] | None = None
    """Tokens to add to the tokenizer of `init_from`, such as the terms of a domain. The embedding grows to fit. See
    docs/tokenizers.md#add-tokens-to-a-model."""
    add_special_tokens: str | list[str] | None = None
    """Like `data.add_tokens`, for control tokens, such as those of a chat template. A document never gives one."""
    text_field: str = "text"
    """The JSON field, or the CSV or Parquet column, that holds raw text."""
    val_fraction: Probability = 0.05
    """The share of each source's tokens that is held out for validation, unless `data.val_path` is set. 0 turns
    validation off."""
    val_tokens: Count = 4_000_000
    """About the most validation tokens to take from each source."""
    cache_dir: str | None = None
    """Where raw text is tokenized to. The default is `~/.cache/shardwright`, and follows `XDG_CACHE_HOME`. The cache
    notices a changed file or tokenizer. It is never cleaned, and you may delete it while nothing runs."""
    workers: Count = 8
    """The number of threads that read data in each rank."""

    @property
    def new_tokens(self) -> list[str]:
        """All tokens that the run adds to the tokenizer, in the order of their ids."""
        return [*as_list(self.add_tokens), *as_list(self.add_special_tokens)]


@dataclass(frozen=True, kw_only=True)
class RetrievalConfig:
    """The `retrieval` section: the database of a RETRO model."""

    path: str | None = None
    """A database from `shardwright neighbors`. Without it, a database of the training text is built in the cache, for
    up to 100 million tokens."""
    neighbors: Count = 2
    """The number of neighbours that are retrieved for each chunk."""
    embedder: str | None = None
    """As `--embedder` of `shardwright neighbors`, for a database that the run builds. With `retrieval.path`, it must be
    null or that database's."""
    index: str | None = None
    """As `--index` of `shardwright neighbors`, for a database that the run builds. With `retrieval.path`, it must be
    null or that database's."""


@dataclass(frozen=True, kw_only=True)
class TrainConfig:
    """The `train` section: a run's length, batches and precision."""

    steps: Count = 1000
    """The length of the run and of its learning-rate schedule. With `stages` it is the sum of their lengths."""
    tokens: Count | None = None
    """The length of the run in tokens. It sets `train.steps` to the fewest steps that have so many."""
    epochs: Positive | None = None
    """The length of the run in passes over its training data, such as 3 or 0.5. It sets `train.steps` to the fewest
    steps that have so many times the samples of all sources together."""
    global_batch_size: Count = 8
    """The number of sequences in a step, over all ranks."""
    ramp_batch_size: Count | None = None
    """The first batch size of a batch-size ramp, and also its increment. It must divide `train.global_batch_size`."""
    ramp_steps: Count | None = None
    """The number of steps after which the ramp reaches `train.global_batch_size`. The ramp must end within the first
    stage."""
    micro_batch_size: Count | None = None
    """The number of sequences in a forward pass. Gradient accumulation follows from it. The default is a data-parallel
    rank's sequences divided by `parallel.pipeline`. It is 1 if that does not divide, or for an MoE model whose results
    depend on it (docs/model.md#mixture-of-experts)."""
    seq_length: Count = 128
    """The number of tokens in a sequence."""
    precision: Literal["fp32", "bf16", "fp16", "fp8"] | None = None
    """The precision of the forward and backward passes. The default is `bf16` on a GPU and `fp32` on a CPU. See
    docs/training.md#precision."""
    kernels: Literal["torch", "apex", "flash4"] = "torch"
    """`apex` uses NVIDIA Apex's fused norms, Adam and gradient accumulation, and `flash4` uses FlashAttention 4 for
    windows and document masks. Both need a GPU. See docs/kernels.md."""
    compile: bool | None = None
    """Apply `torch.compile` to each block and the loss. By default it is on with a GPU. On a CPU it needs a C++
    compiler."""
    deterministic: bool = False
    """Make the run bit for bit the same at any data, pipeline and virtual pipeline size, with ZeRO-1 or FSDP. The
    micro-batch, tensor, context and expert sizes and the kind of device must stay the same. It costs 4 bytes a
    parameter, and each step records a `fingerprint`. See docs/reproducibility.md."""
    stop_at: Count | None = None
    """Save and stop after this step. The learning-rate schedule does not change."""
    skip_steps: list[Count | StepRange] | None = None
    """Steps and ranges, such as `[7,20-25]`, that make no update. All other steps keep their batches and learning
    rates."""
    max_nonfinite_steps: Count = 5
    """A step whose loss or gradient is NaN or infinite is skipped. This many in a row fail the run."""
    on_spike: Literal["continue", "rollback"] = "continue"
    """With `rollback`, a sustained loss spike sends the run back to its last good checkpoint, and it skips the batches
    of the spike. See docs/campaigns.md."""
    spike_steps: Count = 5
    """A loss spike counts as sustained after this many steps in a row."""
    max_rollbacks: Count = 3
    """The run fails after this many rollbacks to the same checkpoint."""
    health_every: Natural = 100
    """Every so many steps, log each layer's `grad_norm/`, `weight_norm/`, `update_norm/`, `activation_rms/` and
    `attention_logit/`, the `loss/` of each source, `slowest_rank` and `data_wait`. 0 turns this off. See
    docs/campaigns.md#health-metrics."""
    peak_tflops: Positive | None = None
    """A rank's peak TFLOP/s, for the `mfu` metric. By default it is looked up by the GPU's name."""
    profile: Count | StepRange | None = None
    """A step, or a range such as `10-12`, to profile. Each rank writes a trace of each step to `profile/` in the run
    folder, for Perfetto or `chrome://tracing`."""

    def skips(self, step: int) -> bool:
        """Tell whether `skip_steps` names this step."""
        return any(step in number_range(entry) for entry in self.skip_steps or ())

    def samples_through(self, step: int) -> int:
        """Count the samples in steps 1 to `step`.

        A ramp raises the batch size by `ramp_batch_size` at even intervals, for the last time after `ramp_steps`.
        """
        increment = self.ramp_batch_size or self.global_batch_size
        rises = self.global_batch_size // increment - 1
        samples = increment * step
        for rise in range(1, rises + 1):
            last_step_before = round_up(rise * (self.ramp_steps or 0), rises) // rises
            samples += increment * max(step - last_step_before, 0)
        return samples

    def samples_of(self, step: int, after: tuple[int, int]) -> range:
        """Return the numbers of the samples in a step.

        Earlier steps may have had other batch sizes, so `after` gives the step after which these settings hold, and
        the number of samples that the run had consumed by then.
        """
        start_step, start_samples = after
        shift = start_samples - self.samples_through(start_step)
        return range(shift + self.samples_through(step - 1), shift + self.samples_through(step))


@dataclass(frozen=True, kw_only=True)
class StageLength:
    """The keys of an entry of `stages`, apart from the sections that it changes."""

    name: str | None = None
    """A label for the log."""
    steps: Count | None = None
    """The stage's length in steps. Give either this or `tokens`."""
    tokens: Count | None = None
    """The stage's length in tokens."""
    schedule_steps: Count | None = None
    """The length of the learning-rate schedule that begins in this stage. The default is the stage's length."""


@dataclass(frozen=True, kw_only=True)
class ParameterGroup:
    """An entry of `optim.groups`."""

    pattern: str
    """A glob with `*`, `?` and `[0-3]` that must match a parameter's whole name. On the command line, quote one that
    has brackets: `pattern:"decoder.layers.[0-3].*"`."""
    lr_scale: NonNegative | None = None
    """Multiplies the scheduled learning rate, and therefore also the effect of weight decay."""
    weight_decay: NonNegative | None = None
    """Replaces `optim.weight_decay`. It also applies to norms and biases, which otherwise get none."""
    freeze: bool | None = None
    """Frozen parameters get no gradient, weight decay or optimizer state. `false` undoes an earlier entry, but not a
    recipe's freezing or `model.freeze_embedding`."""


@dataclass(frozen=True, kw_only=True)
class OptimConfig:
    """The `optim` section: the optimizer and its learning-rate schedule."""

    name: str = "adamw"
    """The optimizer: `adamw`, `muon` or a plugin's. See docs/optimizers.md."""
    options: dict[str, Any] | None = None
    """The chosen optimizer's own options. Set one with `+optim.options.NAME=VALUE`."""
    groups: list[ParameterGroup] | None = None
    """Parameter groups, which give some parameters another learning rate or weight decay, or freeze them. For each key,
    the last entry that matches a parameter and sets that key wins. See docs/optimizers.md#parameter-groups."""
    lr: NonNegative = 3e-4
    """The peak learning rate."""
    schedule: Literal["cosine", "linear", "constant", "wsd"] = "cosine"
    """The learning-rate schedule after the warm-up. `wsd` (warmup-stable-decay) holds the peak and then decays
    linearly."""
    warmup_steps: Natural = 0
    """The number of steps in which the learning rate rises linearly to its peak."""
    min_lr_ratio: Share = 0.1
    """The last step's learning rate, as a share of the peak."""
    decay_fraction: Share = 0.2
    """The share of all steps in which the `wsd` schedule decays."""
    decay_steps: Count | None = None
    """The number of steps in which the `wsd` schedule decays, in place of `optim.decay_fraction`."""
    weight_decay: NonNegative = 0.1
    """Decoupled weight decay, as in AdamW. Vectors, such as norms and biases, get none."""
    decay_embeddings: bool = True
    """Whether weight decay applies to the word and position embeddings, and therefore to a tied output layer."""
    beta1: Probability = 0.9
    """Adam's decay rate for the first moment."""
    beta2: Probability = 0.95
    """Adam's decay rate for the second moment."""
    eps: Positive = 1e-8
    """Adam's epsilon."""
    clip_grad: NonNegative = 1.0
    """Gradient clipping: the largest global gradient norm. 0 turns clipping off."""
    z_loss: NonNegative = 0.0
    """The coefficient of the z-loss, logsumexp(logits)² for each counted token, as in PaLM and OLMo 2. It adds to the
    gradient, but is not part of the logged `loss`, or of a loss that a plugin computes from `logits()`."""
    mup_base_width: Count | None = None
    """Turns on muP. It is the hidden size at which `optim.lr` and `model.init_method_std` were tuned. It needs untied
    embeddings. See docs/campaigns.md#scaling-laws-and-mup."""


@dataclass(frozen=True, kw_only=True)
class EvalConfig:
    """The `eval` section: validation and tasks during training."""

    every: Count = 1000
    """Validate every so many steps, and after the last step."""
    tasks: str | list[str] | None = None
    """Tasks that are scored whenever the run validates: names from lm-evaluation-harness, its YAML files, or files of
    multiple-choice or cloze items. `mmlu:5` asks for five few-shot examples. See docs/evaluation.md."""


@dataclass(frozen=True, kw_only=True)
class CheckpointConfig:
    """The `checkpoint` section: when checkpoints are saved, and which are kept."""

    every: Count = 1000
    """Save a checkpoint every so many steps, and after the last step."""
    keep: Count = 2
    """How many of the newest checkpoints to keep. Milestones, and checkpoints at which the run or a stage finished, are
    kept as well."""
    milestone_every: Count | None = None
    """Every so many steps, save a checkpoint with a file `KEEP` in it. Only a rollback to an earlier step
    removes a checkpoint that has this file."""
    background: bool = True
    """Save asynchronously: training waits only while each rank copies its shard to host memory, and a thread writes
    that copy. `false` saves this memory, which is 12 bytes a parameter over all ranks."""
    retry_seconds: Natural = 1800
    """A save that fails is tried again for this long, and only then ends the run. A full disk ends it at once. See
    docs/buckets.md#when-the-store-fails."""

    def is_milestone(self, step: int) -> bool:
        return self.milestone_every is not None and step % self.milestone_every == 0


@dataclass(frozen=True, kw_only=True)
class RunConfig:
    """The `run` section: a run's folder and time limits."""

    name: str | None = None
    """The run's name. The default is the experiment's name, followed by the command line's settings that change
    results. See docs/training.md#the-run-folder."""
    dir: str | None = None
    """The run folder, on a disk or at a URL such as `s3://BUCKET/NAME` (docs/buckets.md). The default is
    `runs/NAME`."""
    allow_changes: bool = False
    """Resume although settings that change results differ from the checkpoint's. Another model shape or tokenizer is
    still refused."""
    device: Literal["cpu", "gpu"] | None = None
    """Refuse to train on any other kind of device. By default a run takes what the machine has."""
    timeout: Count = 600
    """A rank counts as hung if it finishes no step and stays on one line of code for this many seconds. See
    docs/troubleshooting.md#a-hang."""
    stop_margin: Count = 300
    """Save and stop this many seconds before a Slurm job's time limit. Allow for a step, an evaluation and two
    saves. On Kubernetes, it is a pod's grace period."""
    lease_seconds: Count = 60
    """With a URL as `run.dir`, another job may take over a run whose job has been silent for this long."""


@dataclass(frozen=True, kw_only=True)
class Config:
    """The whole config of a run."""

    seed: Natural = 0
    """Decides the initial weights, the sample order and the dropout masks."""
    plugins: list[Module] | None = None
    """Python modules of your own to import in every rank. See docs/plugins.md."""
    recipe: str = "pretrain"
    """What kind of training this is: `pretrain`, `finetune` (docs/finetuning.md), `upcycle` (docs/model.md#upcycling),
    `retrofit` (docs/retro.md), `distill` or `prune` (docs/distillation.md), `lora` (docs/lora.md) or a plugin's."""
    recipe_options: dict[str, Any] | None = None
    """The chosen recipe's own options. Set one with `+recipe_options.NAME=VALUE`."""
    companions: list[Companion] | None = None
    """The frozen models that the recipe brings, such as a teacher (docs/plugins.md). A run fills it in, with the name,
    the checkpoint and the `model` section of each."""
    base: PinnedWeights | None = None
    """The model that LoRA's adapters belong to (docs/lora.md). A run fills it in from `init_from`."""
    init_from: str | None = None
    """Start a new run from the weights, tokenizer and `model` section of a run folder, a checkpoint (ours or
    Megatron-LM's), or a Hugging Face folder or name. The experiment keeps its own dropout, `reset_attention_mask`,
    `freeze_embedding`, `fp32_residual_connection` and the keys that change only rounding. Your command line or
    experiment may also set another RoPE base or scaling, `sliding_window`, the MTP loss factor, or MoE dropout,
    capacity and load-balancing rates."""
    resume_from: str | None = None
    """Fork a run: continue from this checkpoint or run folder in a new folder, with its optimizer state, step and data
    position. The settings come from your command. The checkpoint's `model` section is taken only if your presets have
    another shape."""
    run: RunConfig = field(default_factory=RunConfig)
    """The run's folder, and its time limits."""
    model: ModelConfig
    """The model. Most keys have NeMo's names, and are also the arguments of `get_decoder_model`."""
    parallel: ParallelConfig = field(default_factory=ParallelConfig)
    """The layout. A run has tensor × pipeline × context × data ranks, and may change all of these keys when it
    resumes."""
    data: DataConfig = field(default_factory=DataConfig)
    """The training and validation data."""
    retrieval: RetrievalConfig = field(default_factory=RetrievalConfig)
    """The retrieval database of a RETRO model."""
    train: TrainConfig = field(default_factory=TrainConfig)
    """The run's length, batch size and precision, and what happens when a step goes wrong."""
    optim: OptimConfig = field(default_factory=OptimConfig)
    """The optimizer and its learning-rate schedule."""
    stages: list[dict[str, Any]] | None = None
    """Splits a run into stages (docs/campaigns.md). Each entry has a length, and may set `data.path`, `data.weights`,
    `train.seq_length`, the two batch sizes, and the RoPE base and scaling keys of `model`. An `optim` section begins a
    new schedule, with `schedule` (by default `constant`), `lr` (by default the learning rate that was reached),
    `warmup_steps` (from that rate), `min_lr_ratio`, `decay_fraction` and `decay_steps`."""
    eval: EvalConfig = field(default_factory=EvalConfig)
    """Validation and benchmark tasks during training."""
    checkpoint: CheckpointConfig = field(default_factory=CheckpointConfig)
    """When checkpoints are saved, and which are kept."""
    logger: LoggerConfig = field(default_factory=LoggerConfig)
    """Copies the metrics to W&B or TensorBoard."""
    launcher: LauncherConfig = field(default_factory=LauncherConfig)
    """Where the run trains. All keys but `kind` are for Slurm or Kubernetes."""

    @property
    def pinned_weights(self) -> list[PinnedWeights]:
        """The weights that the run reads at every start: those of its companions, and LoRA's base."""
        return [*(self.companions or ()), *([self.base] if self.base else [])]

    def companion_configs(self) -> dict[str, "Config"]:
        """Return, for each companion by name, this config with that companion's model and no recipe of its own."""
        plain = replace(self, recipe=Config.recipe, recipe_options=None, companions=None, base=None)
        return {
            companion.name: replace(plain, model=self._with_same_logit_split(companion.model))
            for companion in self.companions or ()
        }

    def _with_same_logit_split(self, companion: ModelConfig) -> ModelConfig:
        """Give each rank a companion's logits for the same tokens as the trained model's.

        The two have one tokenizer, so the rows that only the companion has are padding, and are left out.
        """
        model = self.model
        companion = replace(companion, embedding_split=model.embedding_split)
        if model.vocab_size is None or companion.vocab_size is None:
            return companion
        slices = self.parallel.tensor if model.embedding_split == "vocab" else 1
        rows = round_up(model.vocab_size, model.make_vocab_size_divisible_by * slices) // slices
        vocab_size = min(model.vocab_size, companion.vocab_size)
        return replace(companion, vocab_size=vocab_size, make_vocab_size_divisible_by=rows)

    def merged(self) -> "Config":
        """Return the config of the model that merging LoRA's adapters gives. Any other config stays as it is."""
        if self.base is None or not self.model.transforms:
            return self
        return replace(self, base=None, model=replace(self.model, transforms=self.model.transforms[:-1] or None))


def with_sizes(config: Config, vocab_size: int | None, positions: int | None = None) -> Config:
    """Fill in the vocabulary size and the number of learned positions, where the model leaves them null.

    Without `positions`, there are as many as a sequence has tokens.
    """
    model = replace(config.model, vocab_size=config.model.vocab_size or vocab_size)
    if model.position_embedding_type == "learned_absolute" and model.max_position_embeddings is None:
        model = replace(model, max_position_embeddings=positions or config.train.seq_length)
    return replace(config, model=model)
