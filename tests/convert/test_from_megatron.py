"""From a Megatron-LM launch script to an experiment. Bash itself says which words a script passes."""

import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml

from shardwright.conf.parse import flatten
from shardwright.convert.megatron.script import training_words
from shardwright.launch import command
from shardwright.launch.run import plan_start
from shardwright.tools import from_megatron
from tests.megatron import BatchSizeRamp, OptimizerParamScheduler
from tests.support import column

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
    2>&1 --rampup-batch-size 2 2 4 --eod-mask-loss | cat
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
        **{"lr": 1e-3, "min_lr_ratio": 0.1, "schedule": "cosine", "warmup_steps": 2},
        **{"weight_decay": 0.01, "beta1": 0.9, "beta2": 0.999, "eps": 1e-8, "clip_grad": 1.0},
    }
    assert (found["parallel"], found["data"]["val_fraction"]) == ({"tensor": 2, "sequence": True}, 0.1)
    assert found["stages"] == [{"steps": 4, "schedule_steps": 2}]
    for shown in (result.out, result.err):
        assert "no equal:\n#   --eod-mask-loss\n" in shown
        assert "not needed:\n#   --moe-grouped-gemm --use-distributed-optimizer" in shown
    Path("mine/exp").mkdir(parents=True)
    Path("mine/exp/theirs.yaml").write_text(result.out)
    trained = call(command.main, "--config-dir", "mine", "+exp=theirs", "run.dir=run", "data.cache_dir=cache")
    assert trained.code == 0, trained.err
    assert column("run", "tokens") == [32, 64, 128, 192]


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
    refusal = translate(script, "WIDTH=32")
    assert (refusal.code, refusal.out) == (1, "")
    assert "passes $MORE, $@, which may hold any flags" in refusal.err and LOG in refusal.err
    assert "gives no value to --hidden-size ($WIDTH)" in translate(script, "MORE=", "@=").err
    result = translate(script, "WIDTH=32", "MORE=", "@=")
    found = yaml.safe_load(result.out)
    assert (found["optim"]["lr"], found["optim"]["weight_decay"]) == ("??? --lr", "??? --weight-decay")
    assert (found["model"]["activation"], found["train"]["precision"]) == ("swiglu", "bf16")
    assert "bias: false" in translate(script, "WIDTH=32", "MORE=--seed 1 --disable-bias-linear", "@=").out
    for line in ("--lr $(...)", "--weight-decay $DECAY", "lacks them:\n#   --qk-l2-norm"):
        assert line in result.err
    assert not Path("made").exists()


LOG = "the list of arguments that Megatron-LM prints at start"
SHAPE = "--num-layers 2 --hidden-size 32 --num-attention-heads 4 --max-position-embeddings 16 --seq-length 16"
CALL = f"torchrun pretrain_gpt.py {SHAPE} --global-batch-size 8 --lr 1e-3"


@pytest.fixture
def keys_of(translate):
    def keys_of(script, *variables):
        result = translate(script, *variables)
        assert result.code == 0, result.err
        return flatten(yaml.safe_load(result.out))

    return keys_of


@pytest.fixture
def start_of(translate, call, monkeypatch, text, tokenizer):
    """The start of the run that a script stands for, or the message that refuses it."""

    def start_of(script, *overrides):
        Path("mine/exp").mkdir(parents=True, exist_ok=True)
        Path("mine/exp/theirs.yaml").write_text(translate(script).out)
        found = []
        monkeypatch.setattr(command, "launch", lambda config: found.append(plan_start(config, print)))
        data = [f"data.path={text}", f"data.tokenizer={tokenizer}"]
        result = call(command.main, "--config-dir", "mine", "+exp=theirs", *data, *overrides)
        return found[0] if found else result.err

    return start_of


@pytest.mark.parametrize(
    "addition",
    [
        'if [ "$A" = 1 ]; then MORE=("${MORE[@]}" --profile); fi',
        '[ -n "$A" ] && MORE+=(--tensorboard-dir $A)',
        'if [ -n "$A" ]; then MORE="${MORE[@]} --save=$A"; else MORE="${MORE[@]} --log-throughput"; fi',
    ],
)
def test_flags_that_a_condition_only_adds_to_are_read(keys_of, addition):
    plain = "MORE=(--bf16 --weight-decay 0.1 --train-iters 5)\n{}\n" + CALL + ' "${{MORE[@]}}"'
    assert keys_of(plain.format(addition)) == keys_of(plain.format(""))
    assert keys_of(plain.format(addition))["optim.weight_decay"] == 0.1


@pytest.mark.parametrize(
    "flag",
    [
        *("--bf16", "--min-lr 1e-4", "--lr-decay-style cosine", "--lr-warmup-samples 16", "--lr-warmup-fraction 0.5"),
        *("--lr-decay-samples 40", "--rampup-batch-size 4 4 16", "--split 90,10", "--eval-iters 3", "--optimizer muon"),
        *("--valid-data-path a", "--iterations-to-skip 3", "--recompute-activations", "--use-torch-fsdp2", "--seed 1"),
        *("--vocab-size 512", "--global-batch-size 4", "--seq-length 8", "--train-samples 160", "--lr 1e-2"),
    ],
)
def test_no_key_that_depends_on_an_unread_flag_gets_a_value(keys_of, flag):
    command = f"{CALL} --train-samples 80 --min-lr 1e-5 --lr-warmup-samples 8 --eval-iters 2"
    without, given = keys_of(command), keys_of(f"{command} {flag}")
    unread = keys_of(f'if [ -n "$A" ]; then MORE="{flag}"; fi\n{command} $MORE')
    differing = {key for key in without | given if without.get(key) != given.get(key)}
    assert differing
    for key in differing:
        is_length = key in ("stages", "train.steps")
        assert str(unread.get(key, unread.get("stages") if is_length else None)).startswith("??? --"), key


def test_a_run_refuses_a_key_that_is_left_to_fill_in(start_of):
    script = f"{CALL} --train-iters 5 --weight-decay $DECAY"
    assert "optim.weight_decay has no value" in start_of(script)
    assert start_of(script, "optim.weight_decay=0.3").config.optim.weight_decay == 0.3


@pytest.mark.parametrize(
    ("script", "message"),
    [
        (f'if [ "$1" = a ]; then A="--swiglu"; else A=""; fi\n{CALL} $A', "--swiglu (in $A, which is set under a"),
        (f'[ -n "$B" ] && A="--disable-bias-linear"\n{CALL} $A', "--add-bias-linear (in $A"),
        (f"{CALL} --moe-grouped-gemm $MORE", "passes $MORE, which may hold any flags"),
        (f"{CALL} --data-path $DATA $MORE", "passes $MORE, which may hold any flags"),
        (f"{CALL} --mtp-num-layers $N", "--mtp-num-layers ($N)"),
        (f"export JOB='{CALL}'\nsrun bash -c 'true; $JOB'", "no call of a pretrain*.py that can be read"),
        ("python pretrain_bert.py --num-layers 2", "no call of a pretrain*.py"),
        (f"{CALL}\n{CALL} --bf16", "2 different calls"),
    ],
    ids=range(8),
)
def test_a_script_that_hides_its_model_is_refused_with_the_way_on(translate, script, message):
    result = translate(script)
    assert (result.code, result.out) == (1, "")
    assert message in result.err and LOG in result.err


def their_batches(samples, ramp):
    calculator, sizes = BatchSizeRamp(8, 1, 1, False, 1, *ramp), []
    while sum(sizes) + (size := calculator.get_current_global_batch_size()) <= samples:
        sizes.append(size)
        calculator.update(sum(sizes), consistency_check=False)
    return sizes


@pytest.mark.skipif(BatchSizeRamp is None, reason="this megatron-core has no ramp")
@pytest.mark.parametrize("ramp", [(4, 4, 400), (4, 4, 90), (2, 2, 300)], ids=str)
def test_lengths_in_samples_count_the_ramp_as_megatron_core_does(start_of, translate, ramp):
    script = f"{CALL} --train-samples 1200 --lr-warmup-samples 80 --rampup-batch-size {' '.join(map(str, ramp))}"
    config, theirs = start_of(script).config, their_batches(1200, ramp)
    ours = [len(config.train.samples_of(step, (0, 0))) for step in range(1, config.train.steps + 1)]
    assert ours.index(8) == theirs.index(8)
    assert 1200 - 8 < sum(ours) <= 1200
    assert sum(ours[: config.optim.warmup_steps]) <= 80 < sum(ours[: config.optim.warmup_steps + 1])
    assert (ours == theirs) == ("--rampup-batch-size" not in translate(script).err) == (ramp[0] == 4)


@pytest.mark.parametrize(("style", "decay"), [("linear", 4), ("cosine", 12), ("WSD", 6)])
def test_a_decay_of_another_length_has_the_rates_of_megatron_core(start_of, style, decay):
    flags = f"--min-lr 1e-4 --lr-decay-style {style} --lr-wsd-decay-style linear --lr-wsd-decay-iters 3"
    start = start_of(f"{CALL} {flags} --train-iters 8 --lr-warmup-iters 2 --lr-decay-iters {decay}")
    optimizer = SimpleNamespace(param_groups=[{}])
    theirs = OptimizerParamScheduler(
        optimizer, 0, 1e-3, 1e-4, 2, decay, style, 0, 0, 8, "constant", wsd_decay_steps=3, lr_wsd_decay_style="linear"
    )
    assert start.config.train.steps == 8
    for step in range(1, 9):
        theirs.step(1)
        assert start.schedule.rate(step) == pytest.approx(theirs.get_lr({}))


def test_flags_of_forks_are_translated_or_named_as_changing_the_model(translate, keys_of):
    assert keys_of(f"{CALL} --position-embedding-type alibi")["model.position_embedding_type"] == "alibi"
    told = translate(f"{CALL} --attention-head-type multiquery --glu-activation swiglu --optimizer ademamix").err
    assert "lacks them:\n#   --attention-head-type: see model.num_query_groups\n#   --glu-activation: see" in told
    assert "--optimizer: AdamW takes its place" in told
    assert "--optimizer: our Muon" in translate(f"{CALL} --optimizer muon").err


def test_a_split_without_validation_trains_without(start_of):
    assert start_of(f"{CALL} --train-iters 2 --split 100,0,0 --eval-iters 10").dataset.validation == []


GIVEN = {"num_layers": 2, "hidden_size": 32, "num_attention_heads": 4, "max_position_embeddings": 16, "seq_length": 16}
GIVEN |= {"global_batch_size": 8, "lr": 1e-3, "train_samples": 1200, "lr_warmup_samples": 80, "weight_decay": 0.1}
GIVEN |= {"num_query_groups": 2, "position_embedding_type": "rope", "split": "99,1,0", "eval_iters": 10}
GIVEN |= {"data_path": ["0.3", "/data/a", "0.7", "/data/b"], "rampup_batch_size": ["4", "4", "400"]}
GIVEN |= dict.fromkeys(("bf16", "group_query_attention", "swiglu", "eod_mask_loss", "qk_l2_norm"), True)
NOT_GIVEN = {"adam_beta1": 0.9, "adam_beta2": 0.999, "adam_eps": 1e-8, "clip_grad": 1.0, "hidden_dropout": 0.1}
NOT_GIVEN |= {"lr_decay_style": "linear", "min_lr": 0.0, "seed": 1234, "lr_warmup_iters": 0, "lr_warmup_init": 0.0}
NOT_GIVEN |= {"optimizer": "adam", "muon_momentum": 0.9, "lr_wsd_decay_style": "exponential", "moe_router_topk": 2}
NOT_GIVEN |= {"moe_token_drop_policy": "probs", "glu_linear_offset": 0.0, "softmax_type": "vanilla", "img_h": 224}
NOT_GIVEN |= {"iterations_to_skip": [], "weight_decay_incr_style": "constant", "params_dtype": "torch.bfloat16"}
NOT_GIVEN |= dict.fromkeys(("train_iters", "lr_decay_iters", "num_experts", "fp8", "save", "valid_data_path"))
NOT_GIVEN |= dict.fromkeys(("fp16", "add_bias_linear", "sequence_parallel", "multi_latent_attention"), False)


def printed(values, label=""):
    lines = [f"  {name} {'.' * (48 - len(name))} {values[name]}" for name in sorted(values)]
    lines.insert(5, "WARNING: another rank says something")
    lines = [f"{'-' * 24} arguments {'-' * 24}", *lines, f"{'-' * 20} end of arguments {'-' * 21}"]
    return "".join(f"{label}{line}\n" for line in ["using world size: 8", *lines, "  seed ........ 7"])


@pytest.mark.parametrize("label", ["", " 0: ", "[default0]:"])
def test_the_printed_list_gives_what_its_command_line_gives(translate, label):
    words = {name: " ".join(value) if isinstance(value, list) else value for name, value in GIVEN.items()}
    flags = [f"--{name.replace('_', '-')} {'' if value is True else value}" for name, value in words.items()]
    wanted = translate(f"python pretrain_gpt.py --disable-bias-linear {' '.join(flags)}")
    earlier_start = printed(NOT_GIVEN | GIVEN | {"lr": 1.0}, label)
    assert translate(earlier_start + printed(NOT_GIVEN | GIVEN, label), newline="\r\n") == wanted
    assert "ramp_steps: 100" in wanted.out and "--eod-mask-loss" in wanted.err and "--qk-l2-norm" in wanted.err


def test_a_part_of_the_printed_list_is_refused(translate):
    lines = printed(NOT_GIVEN | GIVEN).splitlines(keepends=True)
    for part in (lines[:-3], lines[4:], [line for line in lines if "adam_beta2" not in line]):
        assert "only a part of Megatron-LM's list" in translate("".join(part)).err
