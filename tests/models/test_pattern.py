"""`model.layer_pattern`: kinds of layer that repeat."""

import pytest
import torch

from shardwright.conf.schema import ParallelConfig
from shardwright.launch import command
from shardwright.models.checks import model_problems
from shardwright.models.spec import model_spec
from shardwright.verify.shrink import shrink
from tests.conf.test_flops import MLA, assert_flops_are_counted
from tests.models.oracle import Oracle
from tests.models.test_options import assert_matches_the_oracle, build, inputs_for
from tests.observe import assert_parity, observe_all
from tests.options import MIXTRAL, ROPE, name
from tests.support import LLAMA, assert_identical, small_config

WINDOWS = ROPE | {"layer_pattern": [{"sliding_window": 3, "rotary_base": 20, "repeat": 3}, {}]}
HEADS = ROPE | {
    "rotary_base": 50,
    "reset_attention_mask": True,
    "layer_pattern": [
        {"num_attention_heads": 8, "num_query_groups": 4, "kv_channels": 6, "qk_layernorm": True},
        {"position_embedding_type": "none", "attention_sinks": True, "transformer_block_type": "reordered_norm"},
    ],
}
BIASED = {"position_embedding_type": "relative", "layer_pattern": [{"sliding_window": 4}, {"headscale": True}]}
# `headscale` and the query groups are meant for the GQA layers, and must not reach MLA's.
WITH_MLA = {"headscale": True, "layer_pattern": [{"attention": "mla", "options": MLA["options"]}, "gqa"]}


class PatternOracle(Oracle):
    """Each layer is that of a uniform model with the keys of its entry."""

    def __init__(self, weights, training, layer_pattern, **options):
        super().__init__(weights, training, **options)
        period = [entry for entry in layer_pattern for _ in range(entry.get("repeat", 1))]
        self.uniform = [Oracle(weights, training, **options | entry) for entry in period]

    def __call__(self, x, documents=None):
        for number in range(self.num_layers):
            layer = self.uniform[number % len(self.uniform)]

            def attention(x, name, layer=layer):
                return layer.self_attention(x, name, None, documents)

            x = layer.block(x, f"layers.{number}", {"attention": attention, "mlp": layer.mlp})
        return self.norm(x, "final_norm")


@pytest.mark.parametrize("options", [WINDOWS, HEADS, BIASED], ids=["windows", "heads", "bias"])
def test_each_layer_computes_what_its_entry_says(options):
    assert_matches_the_oracle(options, kind=PatternOracle)


def test_local_and_global_layers_are_one_pattern():
    short = ROPE | {"sliding_window": 3, "global_layer_every": 2, "no_rope_layers": "global"}
    long = ROPE | {"layer_pattern": [{"sliding_window": 3}, {"position_embedding_type": "none"}]}
    x, _ = inputs_for({})
    assert_identical(build(short).state_dict(), build(long).state_dict())
    assert torch.equal(build(short)(x), build(long)(x))
    assert not torch.equal(build(short)(x), build(ROPE)(x))


def test_a_mixer_gets_only_the_keys_and_options_that_are_meant_for_it():
    decoder = build(ROPE | WITH_MLA)
    assert [block.attention.head_scale is None for block in decoder.layers] == [True, False, True, False]
    assert decoder.layers[0].attention.kv_down.weight.shape == (10 + 8, 32)
    decoder(inputs_for({})[0]).sum().backward()
    assert [key for key, parameter in decoder.named_parameters() if parameter.grad is None] == []


@pytest.mark.parametrize("options", [HEADS, WITH_MLA | MIXTRAL | {"mtp_num_layers": 1}], ids=["heads", "mla"])
def test_flops_are_counted_layer_by_layer(options):
    assert_flops_are_counted(LLAMA | options)


@pytest.mark.parametrize("layout", [{"tensor": 2, "sequence": True, "pipeline": 2}, {"context": 2}], ids=name)
def test_patterns_match_one_process(layout):
    models = [
        LLAMA | HEADS | {"attention_dropout": 0.2},
        LLAMA | WITH_MLA | MIXTRAL | {"mtp_num_layers": 1},
        LLAMA | BIASED,
    ]
    references = observe_all([small_config(model) for model in models], steps=1)
    results = observe_all([small_config(model, layout) for model in models], steps=1)
    for ours, reference in zip(results, references, strict=True):
        assert_parity(ours, reference)


def test_a_shrunk_model_keeps_each_kind_of_layer():
    pattern = [{"sliding_window": 512, "num_query_groups": 8, "repeat": 5}, {"attention": "mla"}]
    large = {"num_layers": 24, "hidden_size": 2048, "num_attention_heads": 16, "layer_pattern": pattern}
    small = shrink(small_config(LLAMA | large, {"tensor": 2, "pipeline": 3}, {"seq_length": 4096}))
    assert list(model_problems(small.model, small.parallel)) == []
    kinds = [(layer.model.attention, layer.model.sliding_window) for layer in model_spec(small.model).layers]
    assert kinds == [("gqa", 32), ("mla", None)] * 2


def test_a_key_of_the_whole_model_need_act_in_only_one_kind_of_layer():
    model = small_config(LLAMA | WITH_MLA | {"kv_channels": 8, "rotary_percentage": 0.5}).model
    assert list(model_problems(model, ParallelConfig())) == []


@pytest.mark.parametrize(
    ("pattern", "others", "message"),
    [
        (
            "[gqa,gqa,gqa]",
            [],
            "has 3 layers, which do not repeat evenly into model.num_layers=4; for model.num_layers, 3 or 6",
        ),
        ("[{repeat:1000000000000}]", [], "or give a pattern of all 4 layers"),
        (
            "[gqa,mamba]",
            [],
            "in model.layer_pattern.1, model.attention must be gqa or gated_delta_net or kda or mla, not",
        ),
        ("[{attention:[a]}]", [], "in model.layer_pattern.0, model.attention must be text"),
        ("[{hidden_size:8}]", [], "a layer cannot have its own hidden_size; it may set repeat, attention, options"),
        (
            "[{rotary_base:5},{rotary_base:6}]",
            ["model.rotary_base=7"],
            "model.rotary_base has no effect with a model.l",
        ),
        ("[{repeat:0}]", [], "repeat must be a whole number (at least 1), not 0"),
        ("[{options:3}]", [], "options must be a mapping"),
        (
            "[{sliding_window:wide}]",
            [],
            "in model.layer_pattern.0, model.sliding_window must be a whole number",
        ),
        ("[{attention:mla,options:{rank:1}},gqa]", [], "no options.rank; its options are q_lora_rank"),
        (
            "[{attention:mla,headscale:true},gqa]",
            [],
            "in model.layer_pattern.0, model.headscale has no effect",
        ),
        ("[mla]", ["model.headscale=true"], "model.headscale has no effect with model.attention=mla"),
        ("[kda,gqa]", ["model.qk_layernorm_across_heads=true"], "has no effect with model.qk_layernorm=false"),
        (
            "[gated_delta_net,gqa]",
            ["model.rotary_scaling_type=yarn"],
            "not valid:\n  - in layer 1, model.rotary_scaling_type has no effect with model.rotary_scaling_factor=null",
        ),
        ("[gqa]", ["model.attention=mla"], "model.attention=mla is in no layer"),
        ("[{position_embedding_type:alibi},gqa]", [], "can only turn RoPE on or off"),
        ("[gqa,{position_embedding_type:none,rotary_base:5}]", [], "in layer 1, model.rotary_base has no effect"),
        ("[gqa,{num_query_groups:1}]", ["parallel.tensor=2"], "parallel.tensor=2 must divide model.num_query_groups=1"),
        ("[gqa,gqa]", ["model.global_layer_every=2"], "model.global_layer_every is a layer pattern too"),
        ("[gqa,gqa]", ["model.arch=retro"], "model.arch=retro has one kind of mixer"),
    ],
    ids=lambda value: value if isinstance(value, str) and value.startswith("[") else "",
)
def test_a_wrong_pattern_is_refused_with_what_would_work(call, pattern, others, message):
    result = call(command.main, "+exp=tiny", f"model.layer_pattern={pattern}", *others)
    assert result.code == 1
    assert message in result.err


def test_patterns_that_differ_in_a_null_are_different_runs(call):
    def folder(pattern):
        settings = "+exp=tiny", "model.sliding_window=4", f"model.layer_pattern={pattern}"
        return call(command.main, *settings, "--cfg", "job", "--package", "run.dir").out

    assert folder("[{sliding_window:null},{}]") != folder("[{},{sliding_window:null}]") != ""
