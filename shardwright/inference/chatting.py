"""A conversation with a model, which its chat template renders."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import torch

from shardwright.convert.chat_template import chat_of
from shardwright.convert.extras import chat_templates, stop_ids
from shardwright.convert.load import load_model
from shardwright.convert.source import StoredModel
from shardwright.data.conversations import Message
from shardwright.errors import UserError
from shardwright.inference.generation import Sampling, as_text, cached_logits, generate


class Answer(NamedTuple):
    """A turn of the model. `generate --chat --json` prints these fields."""

    text: str
    prompt_ids: list[int]
    new_ids: list[int]
    has_ended: bool  # This is true if the model ended its turn itself, and was not cut off.


class ChatSession:
    """A model with the messages so far."""

    def __init__(
        self, stored: StoredModel, device: torch.device, precision: str, sampling: Sampling, system: str | None
    ) -> None:
        if not chat_templates(stored.extras) or stored.spec.retrieval_layers:
            raise UserError(
                f"{stored.checkpoint.path} is no transformer with a chat template. Leave --chat out, or fine-tune "
                "it first (docs/finetuning.md)."
            )
        self._stored = stored
        self._device = device
        self._sampling = sampling
        self._chat = chat_of(stored.tokenizer, stored.extras)
        self._stops = [*stop_ids(stored.extras, stored.tokenizer), *self._end_of_turn()]
        self._messages: list[Message] = [] if system is None else [{"role": "system", "content": system}]
        self._module = load_model(stored, device, precision)
        self.context = stored.context

    def _end_of_turn(self) -> list[int]:
        """Return the token with which the template ends an answer, which a generation config may not list."""
        try:
            return [self._chat.answer_end_id()]
        except ValueError:  # A template that cannot be trained with may still write prompts.
            return []

    def answer(self, message: str, count: int, show: Callable[[str], None]) -> Answer:
        """Add the user's message and the model's answer of at most `count` tokens, which `show` gets as it comes."""
        self._messages.append({"role": "user", "content": message})
        try:
            prompt = self._chat.prompt_ids(self._messages)
        except ValueError as error:
            raise UserError(f"the conversation cannot be sent to the model: {error}.") from None
        if positions := self._stored.model.max_position_embeddings:
            if len(prompt) > positions:
                raise UserError(f"the conversation has {len(prompt):,} tokens, and the model {positions:,} positions.")
            count = min(count, positions - len(prompt) + 1)

        new_ids = []
        # Each turn draws other random numbers. It also gets a new KV cache, since a template may rewrite earlier turns.
        sampling = replace(self._sampling, seed=self._sampling.seed + len(self._messages) // 2)

        def tokens() -> Iterator[int]:
            for token in generate(cached_logits(self._module, self._device), prompt, count, self._stops, sampling):
                new_ids.append(token)
                yield token

        text = ""
        for part in as_text(self._stored.tokenizer, [], tokens()):
            show(part)
            text += part
        self._messages.append({"role": "assistant", "content": text})
        return Answer(text, prompt, new_ids, has_ended=len(new_ids) < count)
