"""A release, reloaded in transformers, against our own model."""

import gc
import logging
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import transformers

from shardwright.convert.load import load_model
from shardwright.convert.source import StoredModel
from shardwright.errors import UserError, refuse

TOLERANCE = 1e-4
_LONGEST = 512
_RELEASE = f"transformers {transformers.__version__}"
_PROBE = "It's 12345 naïve words,\n\n    def f(x):\treturn '速度'  🙂"


def relative_difference(found: torch.Tensor, wanted: torch.Tensor) -> float:
    return ((found - wanted).abs().max() / wanted.abs().max()).item()


@torch.no_grad()
def verify(stored: StoredModel, folder: Path, dtype: torch.dtype | None, auto_tokenizer: bool) -> list[str]:
    """Refuse a release that computes something else, or return what to tell. Both sides compute in fp32."""
    length = min(stored.context, _LONGEST)
    tokens = torch.randint(stored.tokenizer.vocab_size, (length, 1), generator=torch.Generator().manual_seed(0))
    exact, *rounded = _our_logits(stored, tokens, dtype)
    ours = rounded[0] if rounded else exact
    if not ours.isfinite().all():
        raise UserError(f"{stored.checkpoint.path} gives logits that are not finite. Export an earlier checkpoint.")

    transformers.logging.disable_progress_bar()
    for name in ("torchao", "torch.utils._pytree"):  # transformers imports torchao, which lists the kernels it lacks
        logging.getLogger(name).setLevel(logging.ERROR)
    text = _PROBE + stored.tokenizer.decoder().decode(tokens.flatten().tolist())
    try:
        logits, problems = _their_logits(folder, tokens)
        tokenizer = _their_tokenizer(folder, auto_tokenizer)
    except Exception as error:  # its errors share no base class
        raise UserError(f"{_RELEASE} cannot load the export ({_cause(error)}). --no-verify keeps it.") from None
    difference = relative_difference(logits, ours)
    if not difference <= TOLERANCE:
        problems.append(f"its logits differ from ours by {difference:.1e} of the largest, above {TOLERANCE:.0e}")
    if tokenizer(text, verbose=False).input_ids != stored.tokenizer.encode_prompt(text):
        problems.append("its tokenizer gives other ids than ours")
    refuse(f"{_RELEASE} does not read the export as we do, so it is not kept. --no-verify keeps it", problems)
    opening = "Verified" if auto_tokenizer else "The weights, but not AutoTokenizer, are verified"
    lines = [f"{opening} in {_RELEASE}: on {length} tokens, logits differ by {difference:.1e} of the largest"]
    if stored.is_from_transformers:
        lines += _against_source(stored, tokens, exact, text if auto_tokenizer else None)
    if rounded:
        kind = str(dtype).removeprefix("torch.")
        lines.append(f"Rounding the weights to {kind} moves them by {relative_difference(ours, exact):.1e}")
    return lines


def _against_source(stored: StoredModel, tokens: torch.Tensor, ours: torch.Tensor, text: str | None) -> list[str]:
    """A setting that we misread would be missing from our model and the export alike."""
    source = stored.checkpoint.path
    try:
        difference = relative_difference(_their_logits(source, tokens)[0], ours)
    except Exception as error:  # its errors share no base class
        return [f"Warning: it is not compared with the source, which {_RELEASE} cannot run ({_cause(error)})"]
    if not difference <= TOLERANCE:
        raise UserError(
            f"in {_RELEASE}, the logits of {source} differ from ours by {difference:.1e} of the largest, above "
            f"{TOLERANCE:.0e}. Its config.json may have a setting that we do not know: do not train from it."
        )
    lines = [f"The source's logits there differ from ours by {difference:.1e}"]
    if text is None:
        return lines
    try:
        tokenizer = _their_tokenizer(source, auto=True)
    except Exception as error:
        return [*lines, f"Warning: {_RELEASE} cannot load the source's tokenizer to compare it ({_cause(error)})"]
    text += " a ".join(tokenizer.get_added_vocab())
    # No refusal, since some of its classes put their own rules in place of those in tokenizer.json.
    if tokenizer(text, verbose=False).input_ids != stored.tokenizer.encode_prompt(text):
        lines.append("Warning: the source's AutoTokenizer gives other ids than its tokenizer.json, which we follow")
    return lines


def _their_logits(folder: Path, tokens: torch.Tensor) -> tuple[torch.Tensor, list[str]]:
    """And what went wrong in loading. The model leaves memory with the call."""
    gc.collect()  # the one before
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    config._attn_implementation = config._experts_implementation = None  # these may name code to download
    loaded: Any = transformers.AutoModelForCausalLM.from_pretrained(
        folder, config=config, dtype=torch.float32, trust_remote_code=False, output_loading_info=True
    )
    model, report = loaded
    last = range(config.num_hidden_layers, config.num_hidden_layers + getattr(config, "num_nextn_predict_layers", 0))
    of_mtp = tuple(f"model.layers.{number}." for number in last)  # which its causal model does not load
    report["unexpected_keys"] = [name for name in report["unexpected_keys"] if not name.startswith(of_mtp)]
    problems = [f"{kind}: {sorted(names)}" for kind, names in report.items() if names]
    return model(tokens.T, use_cache=False, return_dict=True).logits[0], problems


def _their_tokenizer(folder: Path, auto: bool) -> Any:
    loader: Any = transformers.AutoTokenizer if auto else transformers.PreTrainedTokenizerFast
    return loader.from_pretrained(folder, trust_remote_code=False)


def _cause(error: Exception) -> str:
    return " ".join(str(error).split())[:200]


def _our_logits(stored: StoredModel, tokens: torch.Tensor, dtype: torch.dtype | None) -> Iterator[torch.Tensor]:
    """With the weights as stored, and then, if that changes them, as `dtype` rounds them."""
    config = stored.checkpoint.config
    # transformers attends across the ends of documents.
    config = replace(config, model=replace(config.model, reset_attention_mask=False))
    module = load_model(replace(stored, checkpoint=replace(stored.checkpoint, config=config)), torch.device("cpu"))
    yield module.output(module.hidden(tokens))[:, 0]
    if dtype and any(torch.promote_types(lazy.dtype, dtype) != dtype for lazy in stored.tensors.values()):
        for parameter in module.parameters():
            parameter.copy_(parameter.to(dtype))
        yield module.output(module.hidden(tokens))[:, 0]
