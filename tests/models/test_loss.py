import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from shardwright.conf.schema import ParallelConfig
from shardwright.launch.local import run_ranks
from shardwright.models.loss import ChunkCrossEntropy, output_loss


def problem(scale=1.0):
    """4,200 tokens, which is a chunk and a shorter one. Rows from 37 on are padding, and not zero."""
    generator = torch.Generator().manual_seed(0)
    hidden = scale * torch.randn(1400, 3, 8, generator=generator)
    return (
        hidden,
        torch.randn(48, 8, generator=generator),
        torch.randint(-1, 37, (1400, 3), generator=generator),
    )


def expected(hidden, weight, labels):
    hidden, weight = hidden.double().requires_grad_(), weight.double().requires_grad_()
    loss = F.cross_entropy((hidden @ weight[:37].T).flatten(0, 1), labels.flatten(), ignore_index=-1, reduction="sum")
    return [value.detach().float() for value in (loss, *torch.autograd.grad(0.25 * loss, [hidden, weight]))]


def ours(hidden, weight, labels, entropy):
    loss = output_loss(hidden.requires_grad_(), weight.requires_grad_(), labels, entropy)
    return [loss.detach(), *torch.autograd.grad(0.25 * loss, [hidden, weight])]


def assert_same(found, wanted):
    for a, b in zip(found, wanted, strict=True):
        assert (a - b).norm() < 1e-5 * b.norm()


@pytest.mark.parametrize("scale", [1.0, 30.0], ids=["usual", "logits that would overflow"])
def test_loss_and_gradients_match_plain_cross_entropy(scale):
    found = ours(*problem(scale), ChunkCrossEntropy(0, 37, None))
    assert_same(found, expected(*problem(scale)))
    assert not found[2][37:].any()


def test_the_z_loss_adds_its_gradient_and_leaves_the_loss_alone():
    hidden, weight, labels = problem()
    exact = [each.double().requires_grad_() for each in (hidden, weight)]
    squares = (exact[0] @ exact[1][:37].T).logsumexp(-1).square()[labels >= 0].sum()
    loss, *plain = expected(hidden, weight, labels)
    wanted = [a + b for a, b in zip(plain, torch.autograd.grad(0.25 * 0.1 * squares, exact), strict=True)]
    assert_same(ours(hidden, weight, labels, ChunkCrossEntropy(0, 37, None, z_loss=0.1)), [loss, *wanted])


def test_a_loss_may_have_two_backward_passes():
    hidden, weight, labels = problem()
    loss = output_loss(hidden.requires_grad_(), weight.requires_grad_(), labels, ChunkCrossEntropy(0, 37, None))
    torch.autograd.grad(3 * loss, [hidden, weight], retain_graph=True)
    assert_same([loss.detach(), *torch.autograd.grad(0.25 * loss, [hidden, weight])], expected(*problem()))


def split_loss(world):
    hidden, weight, labels = problem()
    first = 24 * world.rank
    entropy = ChunkCrossEntropy(first, min(24, 37 - first), dist.group.WORLD)
    logits = torch.tensor([[0.0], [1.0], [2.0], [3.0]])[2 * world.rank : 2 * world.rank + 2]
    known = output_loss(
        torch.ones(1, 1, 1), logits, torch.tensor([[3]]), ChunkCrossEntropy(2 * world.rank, 2, dist.group.WORLD)
    )
    return float(known), ours(hidden, weight[first : first + 24], labels, entropy)


def test_a_split_vocabulary_gives_the_same():
    (known, first), (_, second) = run_ranks(ParallelConfig(tensor=2, data=1), split_loss)
    assert known == pytest.approx(0.44019, abs=1e-5)  # gathering the logits first would add log 2
    assert first[0] == second[0]
    assert_same([first[0], first[1] + second[1], torch.cat([first[2], second[2]])], expected(*problem()))


class Largest(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        self.elements = max([self.elements, *(x.numel() for x in tree_leaves(result) if torch.is_tensor(x))])
        return result


def test_the_full_logits_never_exist():
    inputs = problem()
    with Largest() as largest:
        ours(*inputs, ChunkCrossEntropy(0, 37, None))
    assert largest.elements == 4096 * 48
