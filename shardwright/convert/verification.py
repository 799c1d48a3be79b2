"""Verifying a release by loading it in transformers and comparing its logits and token ids with ours."""

import gc
import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import transformers

from shardwright.convert.load import load_model
from shardwright.convert.source import StoredModel
from shardwright.convert.tensors import dtype_name
from shardwright.errors import UserError, refuse
from shardwright.store.transfer import downloaded

TOLERANCE = 1e-4
_MAX_TOKENS = 512
_TRANSFORMERS = f"transformers {transformers.__version__}"
_PROBE_TEXT = "It's 12345 naïve words,\n\n    def f(x):\treturn '速度'  🙂"


def relative_difference(actual: torch.Tensor, expected: torch.Tensor) -> float:
    """Return the largest difference, as a fraction of the largest expected magnitude."""
    return ((actual - expected).abs().max() / expected.abs().max()).item()


@torch.no_grad()
def verify(stored: StoredModel, folder: Path, dtype: torch.dtype | None, auto_tokenizer: bool) -> list[str]:
    """Refuse a release that computes something other than our model, or else return the lines to print.

    `dtype` is that of the release's weights, and both sides compute in fp32. Without `auto_tokenizer`, the tokenizer is
    loaded as a PreTrainedTokenizerFast.
    """
    length = min(stored.context, _MAX_TOKENS)
    tokens = torch.randint(stored.tokenizer.vocab_size, (length, 1), generator=torch.Generator().manual_seed(0))
    exact_logits, rounded_logits = _our_logits(stored, tokens, dtype)
    our_logits = exact_logits if rounded_logits is None else rounded_logits
    if not our_logits.isfinite().all():
        raise UserError(f"{stored.checkpoint.path} gives logits that are not finite. Export an earlier checkpoint.")

    transformers.logging.disable_progress_bar()
    # transformers, and the torchao that it imports, list the kernels that they lack.
    for name in ("transformers.integrations.hub_kernels", "torchao", "torch.utils._pytree"):
        logging.getLogger(name).setLevel(logging.ERROR)
    text = _PROBE_TEXT + stored.tokenizer.decoder().decode(tokens.flatten().tolist())
    try:
        their_logits, problems = _their_logits(folder, tokens)
        their_tokenizer = _their_tokenizer(folder, auto_tokenizer)
    except Exception as error:  # The library's errors share no base class.
        raise UserError(f"{_TRANSFORMERS} cannot load the export ({_cause(error)}). --no-verify keeps it.") from None
    difference = relative_difference(their_logits, our_logits)
    if not difference <= TOLERANCE:  # This also catches NaN.
        problems.append(f"its logits differ from ours by {difference:.1e} of the largest, above {TOLERANCE:.0e}")
    if not _tokenizes_alike(their_tokenizer, stored, text):
        problems.append("its tokenizer gives other ids than ours")
    refuse(f"{_TRANSFORMERS} does not read the export as we do, so it is not kept. --no-verify keeps it", problems)

    opening = "Verified" if auto_tokenizer else "The weights, but not AutoTokenizer, are verified"
    lines = [f"{opening} in {_TRANSFORMERS}: on {length} tokens, logits differ by {difference:.1e} of the largest"]
    if stored.is_from_transformers:
        with downloaded(stored.checkpoint.path) as source:
            lines += _compare_with_source(stored, source, tokens, exact_logits, text if auto_tokenizer else None)
    if dtype and rounded_logits is not None:
        rounding_error = relative_difference(rounded_logits, exact_logits)
        lines.append(f"Rounding the weights to {dtype_name(dtype)} moves them by {rounding_error:.1e}")
    return lines


def _compare_with_source(
    stored: StoredModel, source: Path, tokens: torch.Tensor, our_logits: torch.Tensor, text: str | None
) -> list[str]:
    """Run the model's source in transformers, and compare its logits with ours, and its token ids if there is a `text`.

    A setting that we misread would be missing from our model and the export alike, so only this check finds it.
    """
    try:
        source_logits, _ = _their_logits(source, tokens)
        difference = relative_difference(source_logits, our_logits)
    except Exception as error:  # The library's errors share no base class.
        return [f"Warning: it is not compared with the source, which {_TRANSFORMERS} cannot run ({_cause(error)})"]
    if not difference <= TOLERANCE:
        raise UserError(
            f"in {_TRANSFORMERS}, the logits of {stored.checkpoint.path} differ from ours by {difference:.1e} of "
            f"the largest, above {TOLERANCE:.0e}. Its config.json may have a setting that we do not know: do not train "
            "from it."
        )
    lines = [f"The source's logits there differ from ours by {difference:.1e}"]
    if text is None:
        return lines
    try:
        their_tokenizer = _their_tokenizer(source, auto=True)
    except Exception as error:
        return [*lines, f"Warning: {_TRANSFORMERS} cannot load the source's tokenizer to compare it ({_cause(error)})"]
    # This is only a warning, since some tokenizer classes put their own rules in place of those in tokenizer.json.
    if not _tokenizes_alike(their_tokenizer, stored, text + " a ".join(their_tokenizer.get_added_vocab())):
        lines.append("Warning: the source's AutoTokenizer gives other ids than its tokenizer.json, which we follow")
    return lines


def _our_logits(
    stored: StoredModel, tokens: torch.Tensor, dtype: torch.dtype | None
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Compute `[seq, vocab]` logits for `[seq, 1]` tokens, with the weights as stored and as rounded to `dtype`.

    The second result is None if `dtype` can hold the stored weights exactly.
    """
    # transformers attends across the ends of documents.
    stored = stored.with_model(replace(stored.model, reset_attention_mask=False))
    module = load_model(stored, torch.device("cpu"))
    exact_logits = module.output(module.hidden(tokens))[:, 0]
    if not dtype or all(torch.promote_types(lazy.dtype, dtype) == dtype for lazy in stored.tensors.values()):
        return exact_logits, None
    for parameter in module.parameters():
        parameter.copy_(parameter.to(dtype))
    return exact_logits, module.output(module.hidden(tokens))[:, 0]


def _their_logits(folder: Path, tokens: torch.Tensor) -> tuple[torch.Tensor, list[str]]:
    """Compute `[seq, vocab]` logits in transformers, and return them with the problems that loading has reported."""
    gc.collect()  # The previous model must leave memory before this one is loaded.
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    # These two settings may name code to download.
    # Only the eager attention of transformers has soft-capping.
    config._attn_implementation = "eager" if getattr(config, "attn_logit_softcapping", None) else None
    config._experts_implementation = None
    loaded: Any = transformers.AutoModelForCausalLM.from_pretrained(
        folder, config=config, dtype=torch.float32, trust_remote_code=False, output_loading_info=True
    )
    model, report = loaded
    # transformers' causal model does not load the MTP layers.
    num_mtp_layers = getattr(config, "num_nextn_predict_layers", 0)
    mtp_prefixes = tuple(f"model.layers.{config.num_hidden_layers + layer}." for layer in range(num_mtp_layers))
    report["unexpected_keys"] = [name for name in report["unexpected_keys"] if not name.startswith(mtp_prefixes)]
    problems = [f"{kind}: {sorted(names)}" for kind, names in report.items() if names]
    return model(tokens.T, use_cache=False, return_dict=True).logits[0], problems


def _their_tokenizer(folder: Path, auto: bool) -> Any:
    loader: Any = transformers.AutoTokenizer if auto else transformers.PreTrainedTokenizerFast
    return loader.from_pretrained(folder, trust_remote_code=False)


def _tokenizes_alike(their_tokenizer: Any, stored: StoredModel, text: str) -> bool:
    return their_tokenizer(text, verbose=False).input_ids == stored.tokenizer.encode_prompt(text)


def _cause(error: Exception) -> str:
    """Shorten an error's message to one line."""
    return " ".join(str(error).split())[:200]
