"""What a run says before its first step."""

from collections.abc import Iterator

from shardwright.progress import quantity
from shardwright.training.start import Start


def summary(start: Start, parameters: int, device: str) -> Iterator[str]:
    config, dataset = start.config, start.dataset
    model, layout, train = config.model, config.parallel, config.train
    yield f"Run     {start.folder}"

    vocabulary = f"vocabulary {model.vocab_size:,}"
    if model.vocab_size != dataset.tokenizer.vocab_size:
        vocabulary += f" (the tokenizer uses {dataset.tokenizer.vocab_size:,})"
    yield (
        f"Model   {model.arch}, {quantity(parameters)} parameters: {model.num_layers} layers × "
        f"{model.hidden_size}, {model.num_attention_heads} heads, {vocabulary}"
    )

    tensor = f"tensor {layout.tensor}" + (" with sequence" if layout.sequence else "")
    pipeline = f"pipeline {layout.pipeline}"
    if layout.virtual_pipeline > 1:
        pipeline += f" interleaved {layout.virtual_pipeline}"
    yield (
        f"Layout  {layout.world_size} × {device}: data {layout.data}, {tensor}, {pipeline}; {train.precision}"
        + (", compiled" if train.compile else "")
    )

    counters = start.counters
    samples = counters.samples + (train.steps - counters.step) * train.global_batch_size
    yield (
        f"Tokens  {quantity(samples * train.seq_length)}: {train.steps:,} steps of {train.global_batch_size} × "
        f"{train.seq_length}, in micro-batches of {train.micro_batch_size}"
    )
    total = sum(source.weight for source in dataset.training)
    for number, source in enumerate(dataset.training):
        share = source.weight / total
        epochs = samples * share / ((source.tokens - 1) // train.seq_length)
        yield (
            f"{'' if number else 'Data':8}{source.name}: {quantity(source.tokens)} tokens, {epochs:,.2f} epochs"
            + (f", {share:.1%} of samples" if share < 1 else "")
        )
    validation = ", ".join(f"{quantity(source.tokens)} tokens of {source.name}" for source in dataset.validation)
    yield f"Eval    {validation or 'none'}"

    if config.optim.warmup_steps > train.steps:
        yield f"Note    the run ends within its warm-up of {config.optim.warmup_steps:,} steps, below optim.lr"
    if start.checkpoint:
        what = "Weights from" if start.takes_weights_only else "Resuming from" if start.is_resumed else "Forking from"
        yield f"{what} {start.checkpoint.path}"
    for change in start.changes:
        yield f"Changed: {change}"
