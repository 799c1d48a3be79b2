"""The chunked delta rule and the short convolution, against one token at a time in fp64."""

import pytest
import torch
import torch.nn.functional as F

from shardwright.models.mixers import delta_rule
from shardwright.models.mixers.delta_rule import gated_delta_rule
from shardwright.models.mixers.short_convolution import history_after, short_convolution

LENGTH = 150
# One sample is one document. The other has documents of one token, and starts at and beside the ends of chunks.
STARTS = torch.zeros(LENGTH, 2, dtype=torch.bool).index_put_(
    (torch.tensor([0, 0, 1, 2, 31, 64, 65, 127, 149]), torch.tensor([0, 1, 1, 1, 1, 1, 1, 1, 1])), torch.tensor(True)
)


def token_by_token(query, key, value, log_decay, beta, starts):
    query, key = (x.repeat_interleave(value.shape[2] // x.shape[2], 2) for x in (query, key))
    state, outputs = value.new_zeros(*value.shape[1:3], key.shape[3], value.shape[3]), []
    for t in range(len(value)):
        state = state * log_decay[t, ..., None].exp() * ~starts[t, :, None, None, None]
        lacking = value[t] - torch.einsum("bhk,bhkv->bhv", key[t], state)
        state = state + torch.einsum("bh,bhk,bhv->bhkv", beta[t], key[t], lacking)
        outputs.append(torch.einsum("bhk,bhkv->bhv", query[t], state))
    return torch.stack(outputs), state


def inputs_of(decays, strongest):
    """The decays range from nearly none to `strongest`, and beta goes up to 2."""
    torch.manual_seed(0)
    query, key, value = (torch.randn(LENGTH, 2, *shape, dtype=torch.float64) for shape in ((2, 5), (2, 5), (4, 3)))
    log_decay = -strongest * torch.rand(LENGTH, 2, 4, decays, dtype=torch.float64) ** 12
    beta = 2 * torch.rand(LENGTH, 2, 4, dtype=torch.float64)
    return [x.requires_grad_() for x in (query, F.normalize(key, dim=3), value, log_decay, beta)]


def with_gradients(results, inputs):
    torch.manual_seed(1)
    weights = [torch.randn(result.shape, dtype=torch.float64).to(result.dtype) for result in results]
    return [x.double() for x in (*results, *torch.autograd.grad(results, inputs, weights))]


@pytest.mark.parametrize("decays", [1, 5], ids=["by head", "by channel"])
@pytest.mark.parametrize("strongest", [0.1, 10_000])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-12), (torch.float32, 1e-5)], ids=str)
def test_values_and_gradients_are_those_of_the_recurrence(decays, strongest, dtype, tolerance, monkeypatch):
    monkeypatch.setattr(delta_rule, "_SEGMENT", 128)
    inputs = inputs_of(decays, strongest)
    ours = with_gradients(gated_delta_rule(*(x.to(dtype) for x in inputs), STARTS, None), inputs)
    for found, wanted in zip(ours, with_gradients(token_by_token(*inputs, STARTS), inputs), strict=True):
        assert (found - wanted).norm() <= tolerance * wanted.norm()


@pytest.mark.parametrize("decays", [1, 5])
def test_a_state_carries_on_where_a_call_has_ended(decays):
    inputs, state, outputs = inputs_of(decays, 1), None, []
    for part in zip(*(x.split([70, 1, 79]) for x in (*inputs, STARTS)), strict=True):
        output, state = gated_delta_rule(*part, state)
        outputs.append(output)
    torch.testing.assert_close((torch.cat(outputs), state), token_by_token(*inputs, STARTS))


@pytest.mark.parametrize("decays", [1, 16])
def test_little_more_than_the_inputs_is_saved(decays):
    inputs = [torch.rand(2048, 1, 2, size, requires_grad=True) for size in (16, 16, 16, decays)]
    saved = {}

    def pack(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        gated_delta_rule(*inputs, torch.rand(2048, 1, 2), torch.zeros(2048, 1, dtype=torch.bool), None)
    assert 0.9 < sum(saved.values()) / sum(x.nbytes for x in inputs) < 1.1


@pytest.mark.parametrize("taps", [1, 2, 4])
@pytest.mark.parametrize("calls", [[LENGTH], [1, 1, 63, 1, 84]], ids=str)
def test_the_convolution_is_that_of_each_document_alone(taps, calls):
    torch.manual_seed(0)
    x, weight = torch.randn(LENGTH, 2, 3, 2, dtype=torch.float64), torch.randn(3, 2, taps, dtype=torch.float64)
    history, results = None, []
    for part, starts in zip(x.split(calls), STARTS.split(calls), strict=True):
        results.append(short_convolution(part, weight, starts, history))
        history = history_after(part, taps, starts, history)
    for sample in range(2):
        documents = x[:, sample].flatten(1).tensor_split(STARTS[1:, sample].nonzero()[:, 0] + 1)
        wanted = [F.conv1d(F.pad(text.T, (taps - 1, 0)), weight.view(6, 1, taps), groups=6).T for text in documents]
        torch.testing.assert_close(torch.cat(results)[:, sample].flatten(1), torch.cat(wanted))
