"""The MLPs on their own: alone, and split over a plain process group that megatron-core knows nothing of."""

import pytest
import torch
import torch.distributed as dist
import torch.multiprocessing as mp
import torch.nn.functional as F

from shardwright.models.mlp import GatedMlp, Mlp, ParallelGatedMlp, ParallelMLP
from shardwright.parallel.placement import pieces_of
from tests.support import assert_tensors_agree


def formula(x, weights, activation, gated):
    wide = F.linear(x, weights["fc1.weight"], weights.get("fc1.bias"))
    half = wide.shape[-1] // 2
    wide = wide[..., :half] * activation(wide[..., half:]) if gated else activation(wide)
    return F.linear(wide, weights["fc2.weight"], weights.get("fc2.bias"))


def random_weights(width, gated, outputs=8):
    rows, generator = width * (1 + gated), torch.Generator().manual_seed(0)
    shapes = {"fc1.weight": (rows, 8), "fc1.bias": (rows,), "fc2.weight": (outputs, width), "fc2.bias": (outputs,)}
    return {name: torch.randn(shape, generator=generator) for name, shape in shapes.items()}


def with_gradients(y, x, weights):
    return {"y": y.detach()} | dict(
        zip(["x", *weights], torch.autograd.grad(y.sin().sum(), [x, *weights.values()]), strict=True)
    )


@pytest.mark.parametrize(
    ("arguments", "width"), [((48,), 128), ((49,), 256), ((768,), 2048), ((4096,), 11008), ((8, 129), 256)]
)
def test_a_gated_width_is_rounded_up(arguments, width, monkeypatch):
    monkeypatch.setattr("shardwright.models.mlp.fill_like_linear", lambda *layers: None)
    mlp = GatedMlp(*arguments, device="meta")
    assert (mlp.fc1.weight.shape, mlp.fc2.weight.shape) == ((2 * width, arguments[0]), (arguments[0], width))


@pytest.mark.parametrize(
    ("kind", "options", "width", "activation"),
    [
        (Mlp, {}, 32, F.gelu),
        (Mlp, {"hidden_features": 9, "out_features": 5, "activation": torch.nn.Tanh(), "bias1": False}, 9, torch.tanh),
        (GatedMlp, {}, 128, torch.sigmoid),
        (GatedMlp, {"multiple_of": 4, "activation": F.silu, "bias2": False}, 24, F.silu),
    ],
)
def test_a_flash_attention_state_dict_loads_and_gives_the_formula(kind, options, width, activation):
    mlp, x = kind(8, **options), torch.randn(2, 3, 4, 8, requires_grad=True)
    absent = [f"fc{n}.bias" for n in (1, 2) if not options.get(f"bias{n}", True)]
    weights = random_weights(width, kind.is_gated, options.get("out_features", 8))
    weights = {name: tensor.requires_grad_() for name, tensor in weights.items() if name not in absent}
    mlp.load_state_dict(weights)
    wanted = with_gradients(formula(x, weights, activation, kind.is_gated), x, weights)
    assert_tensors_agree(with_gradients(mlp(x), x, dict(mlp.named_parameters())), wanted)


def test_an_mlp_starts_random_in_its_dtype_and_can_return_its_input():
    first, second = (Mlp(64, return_residual=True, dtype=torch.float64) for _ in range(2))
    x = torch.randn(3, 64, dtype=torch.float64)
    y, residual = first(x)
    assert residual is x
    assert not torch.allclose(y, second(x)[0])
    assert first.fc1.weight.std().item() == pytest.approx(torch.nn.Linear(64, 256).weight.std().item(), rel=0.05)


def check_split_mlps(rank, folder):
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2)
    with pytest.raises(ValueError, match="cannot split a hidden width of 7"):
        ParallelMLP(8, 7, process_group=dist.group.WORLD)
    for kind, activation in ((ParallelMLP, F.gelu), (ParallelGatedMlp, torch.sigmoid)):
        weights = {name: tensor.requires_grad_() for name, tensor in random_weights(6, kind.is_gated).items()}
        x = torch.randn(4, 3, 2, 8, generator=torch.Generator().manual_seed(1), requires_grad=True)
        wanted = with_gradients(formula(x, weights, activation, kind.is_gated), x, weights)
        rows = [3 * rank + row + half for half in ([0, 6] if kind.is_gated else [0]) for row in range(3)]
        parts = {
            "fc1.weight": rows,
            "fc1.bias": rows,
            "fc2.weight": (..., slice(3 * rank, 3 * rank + 3)),
            "fc2.bias": ...,
        }
        for is_split in (False, True):
            torch.manual_seed(0)
            mlp = kind(8, 6, multiple_of=2, process_group=dist.group.WORLD, sequence_parallel=is_split)
            torch.manual_seed(0)
            whole = kind(8, 6, multiple_of=2).state_dict()
            assert all(torch.equal(piece.values, whole[piece.name][piece.slices]) for piece in pieces_of(mlp))

            mlp.load_state_dict({name: weights[name][part] for name, part in parts.items()})
            tokens = slice(2 * rank, 2 * rank + 2) if is_split else ...
            mine = x[tokens].detach().requires_grad_()
            found = with_gradients(mlp(mine), mine, dict(mlp.named_parameters()))
            assert_tensors_agree(
                found, {n: wanted[n][part] for n, part in (parts | {"x": tokens, "y": tokens}).items()}
            )
    dist.destroy_process_group()


def test_split_mlps_give_whole_gradients_without_a_trainer(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    mp.start_processes(check_split_mlps, (tmp_path,), nprocs=2, start_method="forkserver")
