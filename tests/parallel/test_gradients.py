"""That gradients go straight to their buffers. Parity and the oracles show that they are right."""

import pytest
import torch

from shardwright.launch.local import run_ranks
from shardwright.models.decoder import get_decoder_model
from shardwright.models.ffn.dense import FeedForward
from shardwright.models.language_model import LanguageModel
from shardwright.models.output import OutputLayer
from shardwright.parallel import mcore
from shardwright.verify.parity import randomised_trainer
from tests.observe import assert_parity, observe, share_of_batch
from tests.options import MIXTRAL, name
from tests.support import GPT2, LLAMA, assert_tensors_agree, small_config


def copied_matrices(world, config):
    """Return the kinds of matrix whose gradient autograd brought, for the hook to add."""
    trainer, names = randomised_trainer(world, config), set()
    for key, weight in trainer.pipeline.stages[0].named_parameters():

        def note(grads, key=key, weight=weight):
            if grads[0] is not None and weight.ndim > 1:
                names.add(key.removesuffix(".weight").rpartition(".")[2])

        torch.autograd.graph.get_gradient_edge(weight).node.register_prehook(note)
    trainer.compute_gradients(1, share_of_batch(world, config, 1))
    return names


@pytest.mark.parametrize(
    ("model", "layout", "train", "copied"),
    [
        (GPT2, {"data": 2}, {"precision": "bf16"}, {"positions"}),
        (LLAMA | MIXTRAL | {"moe_frequency": 2}, {}, {}, {"router"}),
        (LLAMA, {"tensor": 2}, {}, set()),
        pytest.param(LLAMA | MIXTRAL, {}, {"compile": True}, {"router"}, marks=pytest.mark.slow),
    ],
    ids=name,
)
def test_linear_layers_and_tables_need_no_copy_of_their_gradient(model, layout, train, copied):
    config = small_config(model | {"num_layers": 2}, layout, train | {"micro_batch_size": 4})
    assert run_ranks(config.parallel, copied_matrices, config)[0] == copied


def gradients_before_and_with_hooks_that_double_them(world, config):
    trainer, gradients = randomised_trainer(world, config), []
    for _ in range(2):
        trainer.compute_gradients(1, share_of_batch(world, config, 1))
        weights = dict(trainer.pipeline.stages[0].named_parameters())
        gradients.append({key: weight.main_grad.clone() for key, weight in weights.items()})
        for weight in weights.values():
            weight.register_hook(lambda grad: 2 * grad)
    return gradients


def test_a_hook_on_a_weight_gets_its_gradient_even_if_it_comes_after_a_step():
    config = small_config(GPT2 | {"num_layers": 1})
    before, hooked = run_ranks(config.parallel, gradients_before_and_with_hooks_that_double_them, config)[0]
    assert_tensors_agree(hooked, {key: 2 * gradient for key, gradient in before.items()})


def with_the_loss_in_other_words():
    loss = OutputLayer.loss

    def in_other_words(self, hidden, labels, **options):
        whole = loss(self, hidden, labels, **options)
        return 0.25 * whole + (0.75 * loss(self, hidden, labels, **options) + 0 * hidden.sum())

    OutputLayer.loss = in_other_words


def with_half_the_loss():
    loss = OutputLayer.loss
    OutputLayer.loss = lambda *arguments, **options: 0.5 * loss(*arguments, **options)


@pytest.mark.parametrize("layout", [{}, {"tensor": 2, "pipeline": 2}], ids=name)
def test_a_loss_may_be_scaled_and_added_to(layout):
    model = GPT2 | {"num_layers": 2, "output_bias": True}
    whole = observe(small_config(model))
    assert_parity(observe(small_config(model, layout), with_the_loss_in_other_words), whole)
    half = observe(small_config(model, layout), with_half_the_loss).gradients[0]
    assert_tensors_agree({key: 2 * gradient for key, gradient in half.items()}, whole.gradients[0])


def with_a_large_term_in_the_loss():
    loss = OutputLayer.loss
    OutputLayer.loss = lambda self, x, labels, **options: loss(self, x, labels, **options) + x.float().square().sum()


def test_a_term_in_the_loss_has_its_whole_gradient_in_fp16():
    plain, exact, ours = (
        observe(small_config(GPT2 | {"num_layers": 1}, {}, {"precision": precision}), term).norms[0]
        for precision, term in zip(["fp32", "fp32", "fp16"], [None, *[with_a_large_term_in_the_loss] * 2], strict=True)
    )
    assert exact > 3 * plain
    assert ours == pytest.approx(exact, rel=2**-8)


def test_the_operators_declare_what_they_write():
    grad, x, weight, counts = torch.randn(6, 4), torch.randn(6, 8), torch.randn(4, 8), torch.tensor([2, 0, 4])
    operators = torch.ops.shardwright
    torch.library.opcheck(
        operators.linear_backward, (grad, x, weight, torch.zeros(4, 8), torch.ones(1, dtype=torch.bool), 1, None, None)
    )
    torch.library.opcheck(
        operators.expert_matmul, (x.requires_grad_(), torch.randn(3, 4, 8, requires_grad=True), counts)
    )
    torch.library.opcheck(operators.expert_weight_gradient, (grad, x.detach(), counts))
    torch.library.opcheck(operators.sinkhorn, (grad,))


def with_only_the_first_mlps_weight_learning():
    build = LanguageModel.__init__

    def build_and_freeze(self, *arguments):
        build(self, *arguments)
        for key, parameter in self.named_parameters():
            parameter.requires_grad_(key.endswith("0.mlp.fc1.weight"))

    LanguageModel.__init__ = build_and_freeze


@pytest.mark.slow
def test_the_compiler_keeps_a_gradient_that_nothing_else_in_the_graph_needs():
    ours, reference = (
        observe(
            small_config(LLAMA | {"num_layers": 1}, train={"compile": compiled}),
            with_only_the_first_mlps_weight_learning,
        )
        for compiled in (True, False)
    )
    assert list(reference.gradients[0]) == ["decoder.layers.0.mlp.fc1.weight"]
    assert_parity(ours, reference)


@pytest.mark.slow
def test_a_graph_that_saves_its_buffers_may_have_several_micro_batches_in_flight():
    """As one with recomputed dropout does. This dropout is too rare to drop anything."""
    model = GPT2 | {"num_layers": 2, "activations_checkpoint_granularity": "selective"}
    compiled = small_config(model | {"attention_dropout": 1e-9}, {"pipeline": 2}, {"compile": True})
    assert_parity(observe(compiled), observe(small_config(model)))


class Penalised(torch.autograd.Function):
    """`x`, with the gradient of half the squared norm of `weight`."""

    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(weight)
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad, ctx.saved_tensors[0].clone()


def gradient_of_a_weight_that_is_used_twice(world, config):
    forward = FeedForward.forward
    FeedForward.forward = lambda self, *inputs: Penalised.apply(forward(self, *inputs), self.fc1.weight)
    trainer = randomised_trainer(world, config)
    trainer.compute_gradients(1, share_of_batch(world, config, 1))
    return [piece.values for piece in trainer.optimizer.pieces("grad") if piece.name.endswith("0.mlp.fc1.weight")]


def test_a_split_layers_weight_keeps_the_gradient_of_another_use():
    gradients = []
    for tensor in (1, 2):
        config = small_config(parallel={"tensor": tensor})
        ranks = run_ranks(config.parallel, gradient_of_a_weight_that_is_used_twice, config)
        gradients.append({"fc1": torch.cat([piece for pieces in ranks for piece in pieces])})
    assert_tensors_agree(*gradients)


def gradients_alone_and_in_megatrons_wrapper(world):
    config = mcore.TransformerConfig(num_layers=1, hidden_size=32, num_attention_heads=2)
    sizes = {"num_layers": 1, "hidden_size": 32, "ffn_hidden_size": 64, "num_attention_heads": 2}
    decoder, (x, grad) = get_decoder_model(config, **sizes).eval(), torch.randn(2, 8, 2, 32)
    decoder(x.requires_grad_()).backward(grad)
    alone = {name: weight.grad for name, weight in decoder.named_parameters()}
    decoder.zero_grad()
    mcore.DistributedDataParallel(config, mcore.DistributedDataParallelConfig(), decoder)(x).backward(grad)
    return alone, {name: weight.main_grad for name, weight in decoder.named_parameters()}


def test_the_factory_trains_under_megatrons_own_wrapper():
    assert_tensors_agree(*run_ranks(small_config().parallel, gradients_alone_and_in_megatrons_wrapper)[0])
