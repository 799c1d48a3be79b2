"""Muon against `torch.optim.Muon` on the separate matrices, and on every kind of layout against one process."""

from collections import Counter
from functools import cache
from itertools import pairwise

import pytest
import torch

from shardwright.launch.local import run_ranks
from shardwright.optim import distributed_muon, muon
from shardwright.optim.distributed_muon import MatrixShape, assign_matrices
from shardwright.verify.parity import randomised_trainer, snapshot
from tests.observe import assemble, assert_parity, observe, observe_all, share_of_batch
from tests.options import MIXTRAL, RETRO, name
from tests.support import GPT2, LLAMA, assert_tensors_agree, small_config

MUON = {"name": "muon"}
SEQUENCE, EXPERT, FULL = {"tensor": 2, "sequence": True}, {"expert": 2, "data": 2}, {"shard": "full"}
MODELS = {
    "gpt2": GPT2,
    "llama": LLAMA | {"position_embedding_type": "relative"},
    "moe": LLAMA | MIXTRAL | {"moe_frequency": 2, "moe_shared_experts": 1},
    "retro": LLAMA | RETRO,
}


def separate_matrices(key, tensor):
    """Return each matrix's rows, in the documented order: 2 groups of 2 query heads, a key and a value, of 8 each."""
    rows = torch.arange(len(tensor))
    if tensor.ndim == 1 or any(word in key for word in ("embedding", "output.", "router", "positions")):
        return []
    if "qkv" in key:
        return [part.flatten() for part in rows.view(2, 32).split([16, 8, 8], 1)]
    return rows.chunk((4 if ".experts." in key else 1) * (2 if "fc1" in key else 1))


def pytorchs_changes(before, gradients, norms):
    """Return the changes that PyTorch's Muon and AdamW make from the same gradients."""
    parts = {key: separate_matrices(key, tensor) for key, tensor in before.items()}
    matrices = {(key, rows): before[key][rows] for key in before for rows in parts[key]}
    for_adamw = {key: before[key].clone() for key in before if not parts[key]}
    groups = [{"params": [weight], "weight_decay": 0.1 * (weight.ndim > 1)} for weight in for_adamw.values()]
    optimizers = [
        torch.optim.Muon(matrices.values(), lr=0.01, weight_decay=0.1, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(groups, lr=0.01, betas=(0.9, 0.95), eps=1e-3),
    ]
    for step, norm in zip(gradients, norms, strict=True):
        assert norm > 1  # so that clipping acts
        for (key, rows), matrix in matrices.items():
            matrix.grad = step[key][rows] / norm
        for key, tensor in for_adamw.items():
            tensor.grad = step[key] / norm
        for optimizer in optimizers:
            optimizer.step()
    after = {key: tensor.clone() for key, tensor in before.items()} | for_adamw
    for (key, rows), matrix in matrices.items():
        after[key][rows] = matrix
    return {key: after[key] - before[key] for key in before}


@cache
def one_process(model):
    return observe(small_config(MODELS[model], optim=MUON))


@pytest.mark.parametrize("model", ["llama", "moe"])
def test_one_process_matches_pytorchs_muon_and_adamw(model, monkeypatch):
    ours = one_process(model)
    monkeypatch.setattr(torch.Tensor, "bfloat16", torch.Tensor.clone)  # it iterates in bf16, and an fp32 run does not
    assert_tensors_agree(ours.change, pytorchs_changes(ours.before, ours.gradients, ours.norms))


def master_weights_of_a_step(world, config):
    trainer = randomised_trainer(world, config)
    result = trainer.compute_gradients(1, share_of_batch(world, config, 1))
    before, gradients = (assemble([snapshot(trainer.optimizer.pieces(kind))]) for kind in ("weight", "grad"))
    trainer.update(result, 0.01)
    return before, gradients, result.grad_norm, assemble([snapshot(trainer.optimizer.pieces("weight"))])


def test_in_bf16_it_matches_pytorchs_as_that_is():
    config = small_config(MODELS["moe"], train={"precision": "bf16"}, optim=MUON)
    ((before, gradients, norm, after),) = run_ranks(config.parallel, master_weights_of_a_step, config)
    for key, expected in pytorchs_changes(before, [gradients], [norm]).items():
        assert (after[key] - before[key] - expected).norm() < 2**-8 * expected.norm(), key  # we round the scaled update


def take_one_matrix_at_a_time():
    distributed_muon.BATCH_ELEMENTS = 1


@pytest.mark.parametrize(
    ("models", "layout"),
    [
        (["gpt2", "llama", "retro"], {"data": 2}),
        (["gpt2", "moe"], SEQUENCE | {"pipeline": 2}),
        (["llama", "moe"], {"context": 2, "pipeline": 2, "virtual_pipeline": 2}),
        (["moe"], EXPERT | {"tensor": 2}),
        (["gpt2", "moe", "retro"], FULL | {"data": 2, "tensor": 2}),
        (["moe"], FULL | {"expert": 2, "data": 4, "shard_size": 2}),
    ],
    ids=lambda value: name(value) if isinstance(value, dict) else "+".join(value),
)
def test_every_kind_of_layout_matches_one_process(models, layout):
    configs = [small_config(MODELS[model], layout, optim=MUON) for model in models]
    for model, ours in zip(models, observe_all(configs), strict=True):
        assert_parity(ours, one_process(model))


def test_so_it_does_in_many_rounds():
    config = small_config(MODELS["moe"], EXPERT, optim=MUON)
    assert_parity(observe(config, take_one_matrix_at_a_time), one_process("moe"))


def with_query_key_and_value_as_one():
    matrix_shape = distributed_muon.matrix_shape
    distributed_muon.matrix_shape = lambda declared: matrix_shape(declared)._replace(
        parts=(matrix_shape(declared).rows,), groups=1
    )


def test_parity_notices_matrices_that_are_not_kept_apart():
    with pytest.raises(AssertionError, match="differ"):
        assert_parity(observe(small_config(GPT2, optim=MUON), with_query_key_and_value_as_one), one_process("gpt2"))


def shapes_of_an_update(world, config):
    shapes, orthogonalised = Counter(), muon.orthogonalised
    muon.orthogonalised = lambda x, steps: shapes.update([tuple(x.shape[1:])] * len(x)) or orthogonalised(x, steps)
    trainer = randomised_trainer(world, config)
    trainer.update(trainer.compute_gradients(1, share_of_batch(world, config, 1)), 0.01)
    return shapes


def test_each_matrix_is_orthogonalised_once_and_ranks_share_the_work():
    config = small_config(LLAMA, FULL | {"tensor": 2, "data": 2, "shard_size": 1}, optim=MUON)
    ranks = run_ranks(config.parallel, shapes_of_an_update, config)
    assert ranks == [{(32, 32): 2, (16, 32): 2, (48, 32): 2, (32, 48): 1}] * 4


def test_the_largest_matrix_gets_a_rank_to_itself():
    small, large = MatrixShape(8, 8, (8,), 1), MatrixShape(16, 16, (16,), 1)
    assignments = assign_matrices([small] * 4 + [large] + [small] * 4, [1] * 4 + [4] + [1] * 4, [5, 6, 7])
    assert Counter(assignment.rank for assignment in assignments) == {assignments[4].rank: 1, 6: 4, 7: 4}
    assert all(first != second for first, second in pairwise(sorted(assignments)))
