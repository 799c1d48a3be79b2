"""Continuing a text, a token at a time."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from shardwright.convert.source import StoredModel
from shardwright.data.tokenizer import Tokenizer
from shardwright.errors import UserError
from shardwright.models.language_model import LanguageModel
from shardwright.models.scope import KeyValueCache

# Such a function maps all the text so far, which may only grow, to the next token's logits, `[vocabulary]`.
NextLogits = Callable[[Sequence[int]], Tensor]


@dataclass(frozen=True)
class Sampling:
    """How the next token is chosen from its logits."""

    temperature: float = 0.0  # At 0, decoding is greedy.
    top_k: int | None = None
    top_p: float = 1.0
    seed: int = 0

    def pick(self, logits: Tensor, generator: torch.Generator) -> int:
        """Choose a token from logits of the shape `[vocabulary]`."""
        if not logits.isfinite().all():
            raise UserError("the model's logits are not finite: it has diverged. Use an earlier checkpoint.")
        if not self.temperature:
            return int(logits.argmax())
        best, tokens = logits.cpu().double().topk(min(self.top_k or len(logits), len(logits)))
        probabilities = ((best - best[0]) / self.temperature).softmax(0)
        probabilities[probabilities.cumsum(0) - probabilities >= self.top_p] = 0
        return int(tokens[torch.multinomial(probabilities, 1, generator=generator)])


def cached_logits(module: LanguageModel, device: torch.device) -> NextLogits:
    """Return the model's `NextLogits` for one text. With a KV cache, a call computes only the new tokens."""
    cache = KeyValueCache()

    def next_logits(ids: Sequence[int]) -> Tensor:
        tokens = torch.tensor(ids, device=device)[:, None]
        # cuDNN's attention is left out, because it would plan anew for every length.
        with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
            return module.output(module.hidden(tokens, cache)[-1:])[0, 0]

    return next_logits


def prompt_ids(stored: StoredModel, prompt: str, count: int) -> list[int]:
    """Tokenize a prompt, and check that there is room for `count` more tokens. An empty one starts a document."""
    if prompt.encode(errors="replace").decode() != prompt:
        raise UserError("the prompt is not UTF-8 text. Convert it, with iconv for example.")
    ids = stored.tokenizer.encode_prompt(prompt) or [stored.tokenizer.end_id]
    positions = stored.model.max_position_embeddings
    if positions and len(ids) + count - 1 > positions:
        fix = f"Give --max-new-tokens {positions - len(ids) + 1}" if len(ids) <= positions else "Shorten the prompt"
        raise UserError(
            f"{len(ids)} tokens of prompt and {count} new ones exceed the model's {positions} positions. {fix}."
        )
    return ids


@torch.no_grad()
def generate(
    next_logits: NextLogits, prompt: list[int], count: int, stops: Sequence[int], sampling: Sampling
) -> Iterator[int]:
    """Yield at most `count` new tokens. One of the `stops` ends them, and is not yielded."""
    ids = list(prompt)
    generator = torch.Generator().manual_seed(sampling.seed % 2**63)
    for _ in range(count):
        ids.append(sampling.pick(next_logits(ids), generator))
        if ids[-1] in stops:
            return
        yield ids[-1]


def as_text(tokenizer: Tokenizer, prompt: list[int], tokens: Iterable[int]) -> Iterator[str]:
    """Yield the text that `tokens` add to the prompt's, as they come. A character may take several tokens."""
    decoder = tokenizer.decoder()
    ids = list(prompt)
    shown = len(decoder.decode(ids))
    for token in tokens:
        ids.append(token)
        whole = decoder.decode(ids).rstrip("\N{REPLACEMENT CHARACTER}")
        yield whole[shown:]
        shown = max(shown, len(whole))
    yield decoder.decode(ids)[shown:]
