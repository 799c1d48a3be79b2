import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from shardwright.launch.local import run_ranks
from shardwright.parallel.fp8_weights import fp8_layers
from tests.kernels.test_flex import use_tiles_on_the_cpu
from tests.observe import randomised_trainer, share_of_batch
from tests.options import DEEPSEEK, EXPLICIT, FULL, MIXTRAL, RETRO, name
from tests.support import GPT2, LLAMA, small_config

WAITING = {"item", "tolist", "cpu", "numpy", "nonzero", "masked_select", "__bool__", "__int__", "__float__"}


def torch_after_a_step(world, config):
    randomised_trainer(world, config).compute_gradients(1, share_of_batch(world, config, 1))
    with pytest.raises((AssertionError, RuntimeError)):
        torch.zeros(1, device="cuda")
    return torch.zeros(1).type(), torch.cuda.current_device.__module__


def test_training_on_the_cpu_leaves_torch_untouched():
    config = small_config()
    assert run_ranks(config.parallel, torch_after_a_step, config) == [("torch.FloatTensor", "torch.cuda")]


class HostReads(TorchFunctionMode):
    """Counts the calls for which a host would wait for a GPU."""

    count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name = getattr(function, "__name__", "")
        index = tree_leaves(args[1]) if name == "__getitem__" else []
        self.count += name in WAITING or any(torch.is_tensor(part) and part.dtype == torch.bool for part in index)
        return function(*args, **(kwargs or {}))


def test_host_reads_are_seen():
    x = torch.ones(1)
    with HostReads() as reads:
        [x.item(), x.tolist(), x.cpu(), x.numpy(), x[x > 0], bool(x), int(x), float(x), x.nonzero(), x + 1]
    assert reads.count == 9


def host_reads(world, configs):
    counts = []
    for config in configs:
        trainer, batch = randomised_trainer(world, config), share_of_batch(world, config, 1)
        with HostReads() as reads:
            trainer.compute_gradients(1, batch)
        counts.append(reads.count)
    return counts


@pytest.mark.parametrize("layout", [{}, {"tensor": 2, "sequence": True, "pipeline": 2}])
def test_more_micro_batches_need_no_more_host_reads(layout):
    configs = [small_config(GPT2, layout, {"micro_batch_size": size}) for size in (8, 1)]
    for one, eight in run_ranks(configs[0].parallel, host_reads, configs):
        assert one == eight > 0


def compiled_graphs(world, config):
    """Count the compiled graphs after each of three steps. A break in a graph is an error.

    The casts to fp8 are left out of the count, with one graph for each shape of weight.
    """
    graphs, counts, compile = [], [], torch.compile

    def count(graph, inputs, options=None):
        graphs.append(graph)
        return graph.forward

    torch.compile = lambda *args, **options: compile(*args, **options | {"backend": count, "fullgraph": True})
    use_tiles_on_the_cpu()
    trainer = randomised_trainer(world, config)
    for step in (1, 2, 3):
        trainer.update(trainer.compute_gradients(step, share_of_batch(world, config, step)), 0.01)
        cast_shapes = {layer.fp8_matrices().shape for stage in trainer.stages for layer in fp8_layers(stage)}
        counts.append(len(graphs) - len(cast_shapes))
    return counts


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


DROPOUT = {"hidden_dropout": 0.1, "attention_dropout": 0.1}
DOCUMENTS = {"reset_attention_mask": True, "sliding_window": 5}
ONE, SEQUENCE = {}, {"tensor": 2, "sequence": True}


@pytest.mark.parametrize(
    ("model", "layout", "train", "kinds"),
    [
        (GPT2 | DROPOUT, ONE, {}, 1),
        (LLAMA | DOCUMENTS, {"data": 2}, {}, 1),
        (LLAMA | MIXTRAL, ONE, {}, 1),
        (GPT2 | DROPOUT | {"qk_layernorm": True}, SEQUENCE, {}, 1),
        slow(LLAMA | DEEPSEEK | {"transformer_block_type": "normformer"}, SEQUENCE | {"context": 2}, {}, 1),
        slow(LLAMA | MIXTRAL, {"tensor": 2}, {}, 1),
        slow(LLAMA | {"ffn_hidden_size": 64}, SEQUENCE, {"precision": "fp8"}, 1),
        slow(LLAMA | RETRO, SEQUENCE, {}, 3),
        slow(LLAMA, ONE, {"precision": "fp8"}, 1),
        slow(LLAMA, {"pipeline": 2}, {"precision": "fp16"}, 1),
        slow(LLAMA | DEEPSEEK | FULL | {"moe_frequency": 2}, ONE, {}, 2),
        slow(
            GPT2 | {"num_moe_experts": 4, "moe_capacity_factor": 1, "transformer_block_type": "normformer"}, ONE, {}, 1
        ),
        slow(LLAMA | DOCUMENTS | {"activations_checkpoint_granularity": "selective"}, ONE, {}, 1),
        slow({"position_embedding_type": "relative", "transformer_block_type": "post_ln"}, ONE, {}, 1),
        slow(
            LLAMA | EXPLICIT | {"apply_query_key_layer_scaling": True, "transformer_block_type": "parallel"}, ONE, {}, 1
        ),
        # A block that does not read the neighbours, the one that encodes them, and one that only reads them.
        slow(LLAMA | RETRO, ONE, {}, 3),
    ],
    ids=name,
)
def test_each_kind_of_block_is_one_graph_the_loss_another_and_no_step_adds_one(model, layout, train, kinds):
    config = small_config(model, layout, train | {"compile": True, "micro_batch_size": 4})
    assert run_ranks(config.parallel, compiled_graphs, config)[-1] == [kinds + 1] * 3
