"""From a Megatron-LM launch script to an experiment. Bash itself says which words a script passes."""

import subprocess
from pathlib import Path

import pytest
import yaml

from shardwright.convert.megatron.script import training_words
from shardwright.launch import command
from shardwright.tools import from_megatron
from tests.support import rows

ARRAYS = r"""#!/bin/bash
# Don't forget: python pretrain_bert.py --nothing
export CUDA_DEVICE_MAX_CONNECTIONS=1
TP=1; TP=2 OTHER=3; [ ! -f ../pretrain_gpt.py ] || true; GPUS=${GPUS:-4}
DATA=$1  # the prefix
BATCH=$(($GPUS / TP * (1 + 1)))
MODEL_ARGS=(
    --num-layers 4 --hidden-size 48  # small
    --num-attention-heads 4 --group-query-attention --num-query-groups 2
    --swiglu --disable-bias-linear --normalization RMSNorm --position-embedding-type "rope" --rotary-base=500
    --num-experts 4 --moe-layer-freq '([0]*1+[1]*3)' --moe-aux-loss-coeff 1e-2 --moe-grouped-gemm
)
MODEL_ARGS+=(--seq-length 16 --max-position-embeddings 16)
echo "python pretrain_gpt.py starts"
torchrun --nproc_per_node $GPUS ../pretrain_gpt.py ${MODEL_ARGS[@]} \
    --tensor-model-parallel-size ${TP} --sequence-parallel --use-distributed-optimizer \
    --global-batch-size $BATCH --micro-batch-size 1 --train-samples 12 \
    --lr 1.0e-3 --min-lr 1e-4 --lr-decay-style cosine --lr-warmup-samples 4 --lr-decay-iters 2 \
    --data-path "$DATA" --split 90,9,1 --eval-iters 1 --tokenizer-type HuggingFaceTokenizer --tokenizer-model $2 \
    2>&1 --rampup-batch-size 2 2 100 | cat
"""
STRINGS = r"""
SIZES="--num-layers 2 \
       --hidden-size 32 --num-attention-heads 4"
BLEND="0.3 /data/a 0.7 /data/b"
options=" $SIZES --data-path ${BLEND} --bf16"
options="$options --lr 0.001"
run_cmd="torchrun ${PWD}/pretrain_gpt.py ${options}"
eval $run_cmd
"""


@pytest.fixture
def translate(call):
    def translate(script, *variables, newline="\n", encoding="utf-8"):
        Path("launch.sh").write_text(script, encoding, newline=newline)
        return call(from_megatron.main, "launch.sh", *variables)

    return translate


@pytest.mark.parametrize("script", [ARRAYS, STRINGS], ids=["arrays", "strings"])
def test_the_words_are_those_that_bash_passes(script):
    shown = 'torchrun() { printf "%s\\n" "$@"; }; set -f\n' + script
    printed = subprocess.run(["bash", "-c", shown, "-", "my data", "tok"], capture_output=True, text=True, check=True)
    words = printed.stdout.splitlines()
    last = max(at for at, word in enumerate(words) if word.endswith("/pretrain_gpt.py"))
    assert training_words(script, {"1": "my data", "2": "tok"}) == [words[last + 1 :]]


def test_the_experiment_has_its_values_and_megatrons_defaults_and_trains(translate, call, text, tokenizer):
    result = translate(ARRAYS, f"1={text}", f"2={tokenizer}")
    found = yaml.safe_load(result.out)
    assert found["model"] == {
        **{"num_layers": 4, "hidden_size": 48, "ffn_hidden_size": 128, "num_attention_heads": 4, "num_query_groups": 2},
        **{"normalization": "rmsnorm", "activation": "swiglu", "bias": False, "position_embedding_type": "rope"},
        **{"rotary_base": 500, "num_moe_experts": 4, "moe_dense_layers": 1, "moe_top_k": 2, "moe_router": "softmax"},
        **{"moe_renormalize": True, "moe_aux_loss_coeff": 0.01},
    }
    assert found["optim"] == {
        **{"lr": 1e-3, "min_lr_ratio": 0.1, "schedule": "cosine", "warmup_steps": 1},
        **{"weight_decay": 0.01, "beta1": 0.9, "beta2": 0.999, "eps": 1e-8, "clip_grad": 1.0},
    }
    assert (found["parallel"], found["data"]["val_fraction"]) == ({"tensor": 2, "sequence": True}, 0.1)
    for shown in (result.out, result.err):
        assert (
            "no equal:\n#   --lr-decay-iters: the learning rate decays over all of train.steps\n#   --rampup-batch-size"
            in shown
        )
        assert "not needed:\n#   --moe-grouped-gemm --use-distributed-optimizer" in shown
    Path("mine/exp").mkdir(parents=True)
    Path("mine/exp/theirs.yaml").write_text(result.out)
    trained = call(command.main, "--config-dir", "mine", "+exp=theirs", "run.dir=run", "data.cache_dir=cache")
    assert trained.code == 0, trained.err
    assert rows("run")[-1]["step"] == 3


def test_a_script_saved_on_windows_gives_the_same(translate):
    plain = translate(STRINGS)
    assert yaml.safe_load(plain.out)["data"] == {
        "path": ["/data/a", "/data/b"],
        "weights": [0.3, 0.7],
        "tokenizer": "???",
    }
    assert translate(STRINGS, newline="\r\n", encoding="utf-8-sig") == plain


def test_what_only_running_it_could_tell_is_listed_and_nothing_runs(translate):
    script = """
        touch made; RATE=$(touch made; echo 1); LAYERS=2
        if [ -n "$BIG" ]; then WIDTH=64; else WIDTH=32; fi
        [ -z "$MORE" ] && DECAY=0.1
        python pretrain_gpt.py --num-layers $LAYERS --hidden-size $WIDTH --num-attention-heads 4 --lr $RATE \\
            --weight-decay $DECAY --save `touch made` --qk-l2-norm --swiglu $MORE --bf16 "$@"
    """
    assert "gives no value to --hidden-size" in translate(script).err
    result = translate(script, "WIDTH=32")
    found = yaml.safe_load(result.out)
    assert found["optim"]["lr"] == found["optim"]["weight_decay"] == "???"
    assert (found["model"]["activation"], found["train"]["precision"]) == ("swiglu", "bf16")
    assert "bias: false" in translate(script, "WIDTH=32", "MORE=--seed 1 --disable-bias-linear").out
    for line in (
        "--lr $(...)",
        "--weight-decay $DECAY",
        "lacks them:\n#   --qk-l2-norm",
        "$MORE, which may hold flags",
    ):
        assert line in result.err
    assert not Path("made").exists()
    assert "has 0 different calls" in translate("python pretrain_bert.py --num-layers 2").err
