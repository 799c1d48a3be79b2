"""Our exports in the programs that users run them in: llama.cpp, transformers 4 and lm-evaluation-harness."""

import json
import os
import re
import subprocess
from pathlib import Path

import pytest
import torch
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from shardwright.data.tokenizer_training import TURN_END, special_tokens
from shardwright.tools import evaluate, generate
from tests.convert.families import CASES, FULL, LINEAR, TOKENS, YARN, difference, our_logits, reload, save_model
from tests.convert.test_other_formats import read_gguf
from tests.support import ROOT, python

pytestmark = pytest.mark.runtimes
MIXED = "def größe(x):\n\n    return x[12345] + '速度' # It's  THE 🙂\t\n"
IN_TRANSFORMERS_4 = """
import sys, torch, transformers
assert transformers.__version__.startswith("4.")
tokens = torch.load("tokens.pt")
for folder in sys.argv[2:]:
    attention = "eager" if folder == "gemma2" else None  # Only that one has soft-capping.
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, attn_implementation=attention, output_loading_info=True
    )
    assert not any(report.values()), report
    prompt = transformers.AutoTokenizer.from_pretrained(folder)(sys.argv[1], return_tensors="pt")
    text = model.generate(**prompt, max_new_tokens=8)[0].tolist()
    torch.save((model(tokens).logits.detach(), text), f"{folder}.pt")
"""
IN_FP32 = ["-ctk", "f32", "-ctv", "f32", "-fa", "off", "-t", 1, "-c", 256]
LONG_PROMPT = "the größe of a token, " * 4 + "0123456789"


def yarn(**settings):
    """With this context and base, a head of 8 has two frequencies that are kept, and two on the ramp."""
    usual = YARN | {"original_max_position_embeddings": 1024}
    return {"rope_parameters": usual | settings, "max_position_embeddings": 4096}


SQUARE_STATE = {"linear_key_head_dim": 16, "linear_value_head_dim": 16}
# Each entry has a case of `save_model`, and changes to its config.
NEWER_MODELS = {
    "llama, yarn": ("llama", yarn()),
    "llama, own ramp": ("llama", yarn(truncate=False, beta_fast=20.0, beta_slow=3.0)),
    "mixtral, own ramp and factor": ("mixtral", yarn(beta_fast=4.0, attention_factor=1.3)),
    "qwen2, yarn": ("qwen2", yarn()),
    "qwen3, own factor": ("qwen3 with yarn", {}),
    "qwen3_moe, mscale": ("renormalized qwen3_moe", yarn(mscale=0.7, mscale_all_dim=1.5)),
    "deepseek, as published": ("deepseek_v3", yarn(mscale=1.0, mscale_all_dim=1.0) | {"rms_norm_eps": 1e-6}),
    "deepseek, two mscales": ("deepseek_v3", {"rope_interleave": False, "norm_topk_prob": False}),
    "deepseek, no mscale": ("deepseek_v3", yarn() | {"topk_group": 4, "n_shared_experts": 2}),
    "deepseek, no multiplier": ("deepseek_v3", yarn(attention_factor=1.0) | {"first_k_dense_replace": 0}),
    "deepseek, no query latent": ("plain deepseek_v3", {"tie_word_embeddings": True, "dtype": torch.bfloat16}),
    "qwen3_5, yarn": ("qwen3_5", SQUARE_STATE | yarn(partial_rotary_factor=0.5) | {"head_dim": 32}),
    "qwen3_5_moe": ("qwen3_5_moe", SQUARE_STATE | {"num_hidden_layers": 3, "layer_types": [LINEAR, FULL, LINEAR]}),
}


def in_readers(*arguments):
    result = python(*arguments, executable=os.environ["READERS_PYTHON"])
    assert result.code == 0, result.err


def llama(program, *arguments):
    done = subprocess.run([program, *map(str, arguments)], capture_output=True, stdin=subprocess.DEVNULL, timeout=600)
    assert done.returncode == 0, done.stderr
    return done.stdout.decode(errors="replace"), done.stderr


def llama_ids(model, text):
    Path("prompt.txt").write_text(text)
    return json.loads(llama("llama-tokenize", "-m", model, "-f", "prompt.txt", "--ids", "--no-escape")[0])


def llama_text(model, prompt, count):
    exact = ["--temp", 0, *IN_FP32, "-no-cnv"]
    # It prints from a thread that it does not wait for, so a busy machine may lose the end. Its timings come last.
    for _ in range(50):
        text, log = llama("llama-completion", "-m", model, "-p", prompt, "-n", count, *exact)
        if b"eval time" in log:
            return text.removesuffix("\n\n")
    pytest.fail("llama-completion never printed all of its output")


def llama_logits(model, prompt):
    """The prompt's ids, and the logits after its last token."""
    llama("llama-debug", "-m", model, "-p", prompt, *IN_FP32, "--save-logits", "--logits-output-dir", "logits")
    stem = f"logits/llamacpp-{Path(model).stem}"
    ids = torch.frombuffer(bytearray(Path(f"{stem}-tokens.bin").read_bytes()), dtype=torch.int32)
    return ids.long(), torch.frombuffer(bytearray(Path(f"{stem}.bin").read_bytes()), dtype=torch.float32)


@pytest.fixture
def ours(call):
    def ours(source, prompt, count):
        return json.loads(call(generate.main, source, "--prompt", prompt, "--max-new-tokens", count, "--json").out)

    return ours


def test_transformers_4_reads_every_family_as_we_do(original, convert, ours):
    cases = [case for case in CASES if not case.startswith(("qwen3_5", "olmo_hybrid", "kimi_linear"))]  # new in 5
    for case in cases:
        convert(original(case), case, "hf", "--no-verify")
    torch.save(TOKENS, "tokens.pt")
    in_readers("-c", IN_TRANSFORMERS_4, MIXED, *cases)
    for case in cases:
        (logits, text), wanted = torch.load(f"{case}.pt"), ours(original(case), MIXED, 8)
        assert difference(logits, our_logits(original(case))) < 1e-4, case
        assert [token for token in text if token] == wanted["prompt_ids"] + wanted["new_ids"], case


@pytest.mark.parametrize(
    "case", ["llama", "mistral without window", "qwen2", "qwen3", "mixtral", "renormalized qwen3_moe"]
)
def test_llama_cpp_continues_every_architecture_as_we_do(case, convert, ours, tokenizer, tmp_path):
    source = save_model(case, tmp_path / "source", tokenizer, vocab_size=300)
    convert(source, "model.gguf", "gguf", "--dtype=f32")
    wanted = ours(source, "the größe of a token", 40)
    assert len(wanted["new_ids"]) > 10
    assert llama_text("model.gguf", "the größe of a token", len(wanted["new_ids"])) == wanted["text"]


@pytest.mark.parametrize("name", NEWER_MODELS)
def test_llama_cpp_gives_our_logits_with_yarn_mla_and_gated_delta_net(name, convert, ours, tokenizer, tmp_path):
    case, changes = NEWER_MODELS[name]
    source = save_model(case, tmp_path / "source", tokenizer, vocab_size=300, **changes)
    convert(source, "model.gguf", "gguf", "--dtype=f32")
    ids, logits = llama_logits("model.gguf", LONG_PROMPT)
    assert difference(logits, our_logits(source, ids[None])[0, -1]) < 1e-4
    wanted = ours(source, "the größe of a token", 20)  # These tokens come through the cache or the state.
    if (turn_end := special_tokens(300).index(TURN_END)) in wanted["new_ids"]:  # llama.cpp stops at that name.
        wanted = ours(source, "the größe of a token", wanted["new_ids"].index(turn_end))
    assert len(wanted["new_ids"]) > 5
    printable = wanted["text"].replace("\0", "")  # llama.cpp prints C strings.
    assert llama_text("model.gguf", "the größe of a token", len(wanted["new_ids"])) == printable


@pytest.mark.parametrize(
    ("case", "changes"),
    [
        ("deepseek_v3", {"kv_lora_rank": 64, "qk_nope_head_dim": 32, "v_head_dim": 6, "moe_intermediate_size": 32}),
        ("qwen3_5_moe", SQUARE_STATE),
    ],
    ids=["deepseek", "qwen3_5_moe"],
)
def test_llama_cpp_runs_mla_and_gated_delta_net_in_the_smaller_types(case, changes, convert, tokenizer, tmp_path):
    """Rounding may change a choice of experts, so the weights are compared, and not the logits."""
    source = save_model(case, tmp_path / "source", tokenizer, vocab_size=300, **changes)
    convert(source, "f32.gguf", "gguf", "--dtype=f32")
    exact, _ = read_gguf("f32.gguf")
    for dtype, error in (("f16", 2**-11), ("q8_0", 1 / 200)):
        convert(source, f"{dtype}.gguf", "gguf", "--dtype", dtype)
        for name, rounded in read_gguf(f"{dtype}.gguf")[0].items():
            assert difference(rounded, exact[name]) <= error, name
        _, logits = llama_logits(f"{dtype}.gguf", LONG_PROMPT)
        assert logits.isfinite().all()


@pytest.mark.parametrize(
    ("digits", "marks", "whole_words"),
    [(r"\p{N}{1,3}", "", True), (r"\p{N}", "", False), (r"\p{N}", r"\p{M}", False)],
    ids=["llama", "qwen", "qwen3_5"],
)
def test_llama_cpp_splits_text_as_llama_3_and_qwen_do(digits, marks, whole_words, convert, tokenizer, tmp_path):
    source = save_model("qwen2", tmp_path / "source", tokenizer, vocab_size=50300)
    backend = Tokenizer.from_pretrained("openai-community/gpt2")
    letter = r"[\p{L}\p{M}]" if marks else r"\p{L}"
    words = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?" + letter + "+|" + digits
    words += r"| ?[^\s\p{L}" + marks + r"\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    steps = [pre_tokenizers.Split(Regex(words), "isolated"), pre_tokenizers.ByteLevel(False, use_regex=False)]
    backend.pre_tokenizer, backend.model.ignore_merges = pre_tokenizers.Sequence(steps), whole_words
    if whole_words:
        backend.add_special_tokens(["<s>"])
        backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 50257)])
    backend.save(str(source / "tokenizer.json"))
    convert(source, "model.gguf", "gguf")
    text = MIXED + "हिन्दी e\u0301's " + (ROOT / "docs/training.md").read_text()
    assert llama_ids("model.gguf", text) == backend.encode(text).ids


def test_llama_cpp_splits_text_as_sentencepiece_does(convert, tokenizer, tmp_path):
    """The tokenizer is as transformers converts Llama 2's: every split of a token into two others is a merge."""
    spaces = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    learner, text = Tokenizer(models.BPE()), (ROOT / "docs/training.md").read_text()
    learner.pre_tokenizer = pre_tokenizers.Metaspace()
    learner.train_from_iterator([text], trainers.BpeTrainer(vocab_size=700, show_progress=False))
    pieces = [piece for piece in sorted(learner.get_vocab(), key=learner.token_to_id) if "\n" not in piece]
    names = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *pieces]
    vocabulary = {name: number for number, name in enumerate(names)}
    splits = [(piece[:cut], piece[cut:]) for piece in pieces for cut in range(1, len(piece))]
    merges = [pair for pair in splits if pair[0] in vocabulary and pair[1] in vocabulary]
    backend = Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True))
    backend.pre_tokenizer = spaces
    backend.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    backend.add_special_tokens(names[:3])
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    source = save_model("llama", tmp_path / "source", tokenizer, vocab_size=len(names), bos_token_id=1, eos_token_id=2)
    backend.save(str(source / "tokenizer.json"))
    (source / "tokenizer_config.json").write_text(json.dumps({"bos_token": "<s>", "eos_token": "</s>"}))
    convert(source, "model.gguf", "gguf")
    assert llama_ids("model.gguf", MIXED + text) == backend.encode(MIXED + text).ids


def test_llama_cpp_runs_smollm2_in_every_type(convert, ours):
    name, prompt = "HuggingFaceTB/SmolLM2-135M", "1, 2, 3, 4, 5, 6,"
    wanted = ours(name, prompt, 12)["text"]
    for dtype in ("f32", "f16", "q8_0"):
        convert(name, "model.gguf", "gguf", "--dtype", dtype, "--overwrite")
        assert llama_text("model.gguf", prompt, 12) == wanted
    assert llama_ids("model.gguf", MIXED) == Tokenizer.from_pretrained(name).encode(MIXED).ids


def test_the_tiny_run_gives_one_text_everywhere_and_the_harness_scores_it(call, convert, ours):
    from transformers import AutoTokenizer

    short = ["run.name=tiny", "train.steps=200", "data.val_tokens=5000"]
    trained = python(ROOT / "train.py", "+exp=tiny", "parallel.tensor=2", "parallel.pipeline=2", *short)
    assert trained.code == 0, trained.err
    convert("runs/tiny", "runs/tiny/hf", "hf")
    convert("runs/tiny", "tiny.gguf", "gguf", "--dtype=f32")
    tokenizer = AutoTokenizer.from_pretrained("runs/tiny/hf")
    for prompt in ("import ", "def main(", "class Größe:\n    def"):
        wanted = ours("runs/tiny", prompt, 48)["text"]
        ids = reload("runs/tiny/hf").generate(**tokenizer(prompt, return_tensors="pt"), max_new_tokens=48)[0]
        assert tokenizer.decode(ids) == wanted == llama_text("tiny.gguf", prompt, 48)
    text = MIXED + Path(json.__file__).read_text()
    assert llama_ids("tiny.gguf", text) == tokenizer(text).input_ids

    # One short document, for which the harness's windows are ours. It leaves out the end token.
    document = "import os\nimport sys\n\ndef main(args):\n    return os.path.join(sys.prefix, args[0])\n"
    Path("held_out.jsonl").write_text(json.dumps({"text": document}) + "\n")
    page = (ROOT / "docs/evaluation.md").read_text()
    Path("tasks").mkdir()
    Path("tasks/my_text.yaml").write_text(re.search(r"```yaml\n(task: my_text.*?)```", page, re.DOTALL)[1])
    arguments = re.search(r"^lm_eval (.*?)```", page, re.DOTALL | re.MULTILINE)[1].replace("\\\n", "").split()
    in_readers("-m", "lm_eval", *arguments, "--output_path", "scores")
    theirs = json.loads(next(Path("scores").rglob("results*.json")).read_text())["results"]["my_text"]
    scores = json.loads(call(evaluate.main, "runs/tiny", "--data=held_out.jsonl", "--json").out)
    logits = our_logits("runs/tiny", torch.tensor([[0, *tokenizer(document).input_ids]]))
    ending = -logits[0, -1].log_softmax(0)[0].item() / (scores["loss"] * scores["tokens"])
    assert theirs["bits_per_byte,none"] == pytest.approx(scores["bits_per_byte"] * (1 - ending), rel=1e-4)
