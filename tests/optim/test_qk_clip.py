"""QK-clip, against logits that are computed from the queries and keys themselves."""

from unittest.mock import patch

import pytest
import torch

from shardwright.launch.local import run_ranks
from shardwright.models.attention import Attention
from shardwright.verify.parity import randomised_trainer
from tests.observe import assert_parity, observe, share_of_batch
from tests.options import name
from tests.support import LLAMA, small_config

SHARP = LLAMA | {"num_layers": 1, "init_method_std": 0.5, "sliding_window": 5}
MLA = {"attention": "mla", "num_query_groups": None}
MLA["options"] = {"q_lora_rank": 12, "kv_lora_rank": 10, "qk_nope_head_dim": 6, "qk_rope_head_dim": 8, "v_head_dim": 4}
KINDS = [{"attention_output_gate": True}, {"num_query_groups": None, "qkv_bias": True}, MLA]


def largest_logits_in_two_steps(world, config):
    """Take the same step twice without a learning rate. Return each head's largest logit in both, and the values."""
    trainer, attend, found, values = randomised_trainer(world, config), Attention.attend, [], []

    def noting(self, query, key, value, *rest):
        key_of_head = key.repeat_interleave(query.shape[2] // key.shape[2], 2)
        logits = torch.einsum("qbhd,kbhd->hbqk", query, key_of_head) * self.scale
        found.append(logits.tril().triu(-4).amax((1, 2, 3)).detach())
        values.append(value.detach())
        return attend(self, query, key, value, *rest)

    with patch.object(Attention, "attend", noting):
        for _ in range(2):
            trainer.update(trainer.compute_gradients(1, share_of_batch(world, config, 1)), 0.0)
    return torch.stack(found).unflatten(0, (2, -1)).amax(1), torch.stack(values).chunk(2)


@pytest.mark.parametrize("options", KINDS, ids=name)
def test_heads_above_the_limit_come_down_to_it_and_nothing_else_changes(options):
    def run(limit):
        config = small_config(SHARP | options | {"qk_clip": limit}, train={"micro_batch_size": 2})
        return run_ranks(config.parallel, largest_logits_in_two_steps, config)[0]

    limit = float(run(None)[0][0].quantile(0.5))
    (before, after), values = run(limit)
    assert before.min() < limit < before.max()
    torch.testing.assert_close(after, before.clamp(max=limit))
    assert torch.equal(*values)


@pytest.mark.parametrize("layout", [{"tensor": 2, "context": 2}, {"pipeline": 2, "data": 2, "shard": "full"}], ids=name)
def test_it_is_the_same_on_any_layout(layout):
    model = SHARP | KINDS[1] | {"num_layers": 2, "qk_clip": 10.0, "mtp_num_layers": 1}
    ours, reference = (observe(small_config(model, split, optim={"name": "muon"})) for split in (layout, {}))
    assert_parity(ours, reference)
    with pytest.raises(AssertionError, match="differ"):
        assert_parity(observe(small_config(model | {"qk_clip": None}, optim={"name": "muon"})), reference)
