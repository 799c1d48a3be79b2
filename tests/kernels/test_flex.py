"""The GPU's way with windows and documents. Uncompiled, flex attention asks `visible` everywhere and ignores the
lists of tiles, so those have a test of their own."""

import pytest
import torch
from torch.nn.attention import flex_attention

from shardwright.kernels import flex, native, table
from shardwright.kernels.flex import TILE
from shardwright.models import attention, attention_mask
from tests.models.test_loss import Largest
from tests.models.test_options import assert_matches_the_oracle, build, inputs_for
from tests.options import name
from tests.support import assert_tensors_agree

DOCUMENTS = {"reset_attention_mask": True}
MASKED = [
    DOCUMENTS | {"sliding_window": 3, "position_embedding_type": "kerple"},
    DOCUMENTS | {"kv_channels": 16, "activations_checkpoint_granularity": "selective"},
    {"sliding_window": 5, "position_embedding_type": "rope"},
]
CPU = torch.device("cpu")


def choose_as_on_a_gpu(assign):
    assign(attention_mask, "target", lambda kernel_options, device, dtype: table.Target((9, 0), dtype))


def use_tiles_on_the_cpu(assign=setattr):
    choose_as_on_a_gpu(assign)
    assign(flex, "_compiled", lambda: flex_attention.flex_attention)
    assign(flex_attention, "_validate_device", lambda *_: None)  # only its compiled form lacks a backward pass


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("options", MASKED, ids=name)
def test_flex_attention_matches_the_oracle(options, monkeypatch):
    use_tiles_on_the_cpu(monkeypatch.setattr)
    monkeypatch.setattr(native, "repeat_kv", None)  # and with it the other kernel
    assert_matches_the_oracle(options | {"num_layers": 1})


@pytest.mark.parametrize(
    ("options", "is_training", "is_tiled"),
    [
        ({}, True, True),
        ({"attention_dropout": 0.1}, True, True),
        ({"attention_dropout": 0.1}, False, True),
        ({"use_flash_attention": False}, True, False),
    ],
    ids=name,
)
def test_a_mask_is_dense_only_where_the_kernel_lacks_something(options, is_training, is_tiled, monkeypatch):
    use_tiles_on_the_cpu(monkeypatch.setattr)
    x, inputs = inputs_for(DOCUMENTS)
    built = build(DOCUMENTS | options).train(is_training).new_context(x.shape[:2], CPU, **inputs).attention_masks[0]
    assert isinstance(built.mask, flex.Tiles if is_tiled else torch.Tensor)


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("options", [{}, MASKED[0] | {"attention_sinks": True}], ids=name)
def test_flex_attention_drops_what_the_definition_drops(options, monkeypatch):
    def results():
        decoder, (x, inputs) = build(options | {"attention_dropout": 0.4, "num_layers": 1}).train(), inputs_for(options)
        context = decoder.new_context(x.shape[:2], CPU, dropout_seeds=torch.arange(x.shape[1]), **inputs)
        (y := decoder.run_alone(x, context, None)).square().mul(x).sum().backward()
        return {"y": y} | {name: parameter.grad for name, parameter in decoder.named_parameters()}

    explicit = results()
    use_tiles_on_the_cpu(monkeypatch.setattr)
    monkeypatch.setattr(attention, "explicit_attention", None)
    assert_tensors_agree(results(), explicit)


def spread(counts, columns, length, tile):
    """Turn lists of tiles into a mask of `[batch, rows, columns]` elements."""
    tiles = torch.zeros_like(columns).scatter(
        -1, columns.long(), (torch.arange(columns.shape[-1]) < counts[..., None]).int()
    )
    return tiles[:, 0].repeat_interleave(tile[0], 1).repeat_interleave(tile[1], 2)[:, :length, :length].bool()


def documents_of(length):
    """Return ids of one document, a few long ones, ones that end with a tile, and ones numbered in no order."""
    places = torch.arange(length)
    return torch.stack([places * 0, places // 300, places // (2 * TILE), (places // 170 * 2) % 3], dim=1)


@pytest.mark.parametrize("length", [5, 5 * TILE, 5 * TILE + 1])
@pytest.mark.parametrize("window", [1, 2, TILE + 1, TILE + 2, 2 * TILE - 1, 2 * TILE, 9999])
@pytest.mark.parametrize(
    ("is_causal", "has_documents", "query_tile"),
    [(True, True, TILE), (True, False, TILE), (False, True, TILE), (True, True, 2 * TILE)],
)
def test_the_tiles_cover_what_is_visible_and_nothing_else(length, window, is_causal, has_documents, query_tile):
    documents, places = documents_of(length) if has_documents else None, torch.arange(length)
    expected = torch.ones(1, length, length, dtype=torch.bool).triu(1 - window).tril(0 if is_causal else window - 1)
    if has_documents:
        expected = expected & (documents.T[:, :, None] == documents.T[:, None])
    mask = flex.block_mask(length, 0 if is_causal else 1 - window, window - 1, documents, CPU, query_tile)
    tile = query_tile, TILE
    asked = mask.mask_mod(torch.arange(len(expected))[:, None, None], None, places[:, None], places)
    part = spread(mask.kv_num_blocks, mask.kv_indices, length, tile)
    full = spread(mask.full_kv_num_blocks, mask.full_kv_indices, length, tile)
    assert not (part & full).any()  # the kernel would count those keys twice
    assert torch.equal(full | (part & asked), expected)
    assert torch.equal(
        spread(mask.q_num_blocks, mask.q_indices, length, tile[::-1]).mT, part
    )  # the backward pass's lists
    assert torch.equal(spread(mask.full_q_num_blocks, mask.full_q_indices, length, tile[::-1]).mT, full)


def test_hidden_tiles_are_passed_over_and_no_dense_mask_is_made():
    length = 64 * TILE
    documents = torch.arange(length)[:, None] // (4 * TILE)
    with Largest() as largest:
        mask = flex.block_mask(length, 0, length, documents, CPU)
    assert largest.elements == length
    assert (mask.kv_num_blocks.sum(), mask.full_kv_num_blocks.sum()) == (16 * 4, 16 * 6)


@pytest.mark.slow
@torch.no_grad()
def test_the_compiled_kernel_gives_what_a_dense_mask_gives(monkeypatch):
    decoder = build(DOCUMENTS | {"sliding_window": 300, "position_embedding_type": "alibi", "num_layers": 1})
    x, documents = torch.randn(5 * TILE + 9, 4, 32), documents_of(5 * TILE + 9)
    dense = decoder(x, documents=documents)
    choose_as_on_a_gpu(monkeypatch.setattr)
    monkeypatch.setattr(native, "repeat_kv", None)
    assert_tensors_agree({"y": decoder(x, documents=documents)}, {"y": dense})
