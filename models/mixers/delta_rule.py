"""The definition of the gated delta rule, which Gated DeltaNet and KDA share.

Each head has a state S of shape `[key size, value size]`, which is zero where a document starts. For each token:

    S = exp(log_decay) * S                    # one factor for the head, or one for each row
    S = S + beta * outer(key, value - key @ S)
    output = query @ S

That is computed for a chunk of tokens at a time (Yang et al. 2024, arXiv:2412.06464). Only the state passes from one
chunk to the next.
"""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

_CHUNK = 64
_CHUNK_WITH_CHANNELS = 32  # A chunk then has a decay for each pair of tokens and each channel.
_SEGMENT = 512  # The backward pass recomputes this many tokens at a time, so only the inputs are saved.


def gated_delta_rule(
    query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, beta: Tensor, starts: Tensor, state: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Return the outputs in the shape and dtype of `value`, and the `[batch, heads, key size, value size]` last state.

    The first four inputs are `[seq, batch, heads, size]`, and `beta` is `[seq, batch, heads]`. The size of `log_decay`
    is 1 or the keys'. Several consecutive heads may share a query and a key. `starts` is `[seq, batch or 1]`, and is
    true where a document starts. `state` is that before the first token, or None for zeros.
    """
    dtype = torch.promote_types(value.dtype, torch.float32)
    if state is None:
        state = value.new_zeros(*value.shape[1:3], key.shape[3], value.shape[3], dtype=dtype)
    log_decay = log_decay.masked_fill(starts[:, :, None, None], -torch.inf)
    outputs = []
    for segment in zip(*(x.split(_SEGMENT) for x in (query, key, value, log_decay, beta[..., None])), strict=True):
        output, state = checkpoint(_segment, state, *segment, use_reentrant=False, preserve_rng_state=False)
        outputs.append(output)
    assert state is not None
    return torch.cat(outputs), state


def _segment(state: Tensor, *inputs: Tensor) -> tuple[Tensor, Tensor]:
    """Run some chunks of tokens. All that does not depend on the state is computed for all of them at once."""
    _, _, given_value, given_decay, _ = inputs
    length, _, heads, _ = given_value.shape
    chunk = min(_CHUNK if given_decay.shape[3] == 1 else _CHUNK_WITH_CHANNELS, length)
    query, key, value, log_decay, beta = (_in_chunks(x.to(state.dtype), chunk, heads) for x in inputs)

    between = _decay_between_tokens(log_decay)
    since_start = log_decay.cumsum(-2).exp()
    until_end = between[..., -1, :, :]
    # A token writes what the state lacks of its value. That depends on the chunk's earlier writes, and solving for
    # them gives each write as `from_values - from_state @ state`.
    earlier_writes = (beta * _scores(key, key, between)).tril(-1)
    solved = torch.linalg.solve_triangular(
        earlier_writes, beta * torch.cat([value, key * since_start], -1), upper=False, unitriangular=True
    )
    from_values, from_state = solved.split([value.shape[-1], key.shape[-1]], -1)

    first_states = []
    writes = []
    by_chunk = from_values, from_state, (key * until_end).mT, since_start[..., -1, :, None]
    for chunk_from_values, chunk_from_state, keys_at_end, chunk_decay in zip(*by_chunk, strict=True):
        first_states.append(state)
        writes.append(chunk_from_values - chunk_from_state @ state)
        state = chunk_decay * state + keys_at_end @ writes[-1]

    output = (query * since_start) @ torch.stack(first_states) + _scores(query, key, between).tril() @ torch.stack(
        writes
    )
    return output.movedim(3, 1).flatten(0, 1)[:length].to(given_value.dtype), state


def _in_chunks(x: Tensor, chunk: int, heads: int) -> Tensor:
    """Turn `[seq, batch, its heads, size]` into `[chunks, batch, heads, chunk, size]`.

    The last chunk is filled with zeros, which neither decay the state nor write to it.
    """
    x = F.pad(x, (0, 0, 0, 0, 0, 0, 0, -len(x) % chunk))
    if x.shape[2] < heads:
        x = x.repeat_interleave(heads // x.shape[2], 2)
    return x.unflatten(0, (-1, chunk)).movedim(1, 3)


def _decay_between_tokens(log_decay: Tensor) -> Tensor:
    """From `[..., tokens, size]`, compute the `[..., later token, earlier token, size]` decay from one to the other.

    Each sum has only its own terms. A difference of two cumulative sums would lose small decays after large ones.
    """
    tokens = torch.arange(log_decay.shape[-2], device=log_decay.device)
    is_later = (tokens[:, None] > tokens)[..., None]
    return log_decay[..., :, None, :].where(is_later, 0).cumsum(-3).exp()


def _scores(later: Tensor, earlier: Tensor, between: Tensor) -> Tensor:
    """Return the dot products of all pairs of tokens in a chunk, with each channel weighted by its decay."""
    if between.shape[-1] == 1:
        return later @ earlier.mT * between[..., 0]
    return (later[..., :, None, :] * earlier[..., None, :, :] * between).sum(-1)
