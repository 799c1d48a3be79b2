"""A model's chat template: the default one, and the `Chat` that applies it. This module does not import torch."""

from dataclasses import replace

from shardwright.convert.extras import chat_templates
from shardwright.data.chat import ADDING_CHAT_TOKENS, Chat
from shardwright.data.tokenizer import Tokenizer
from shardwright.data.tokenizer_training import TURN_END, TURN_START
from shardwright.errors import UserError
from shardwright.stored.extras import Extras

_CHATML = r"""{%- for message in messages -%}
{{- '<|im_start|>' + message['role'] + '\n' + message['content'] + '<|im_end|>\n' -}}
{%- endfor -%}
{%- if add_generation_prompt -%}
{{- '<|im_start|>assistant\n' -}}
{%- endif -%}
"""


def with_default_template(extras: Extras, tokenizer: Tokenizer) -> Extras:
    """Give ChatML to a model that has no chat template, if its tokenizer has ChatML's tokens."""
    if chat_templates(extras) or tokenizer.missing([TURN_START, TURN_END]):
        return extras
    return replace(extras, templates={"default": chatml_template(tokenizer)})


def chatml_template(tokenizer: Tokenizer) -> str:
    """Return the Jinja source of ChatML, which begins with the start token if the tokenizer has one."""
    if tokenizer.missing([TURN_START, TURN_END]):
        raise UserError(f"the tokenizer lacks ChatML's tokens. Add them with {ADDING_CHAT_TOKENS}")
    return ("{{- bos_token -}}\n" if tokenizer.start_ids else "") + _CHATML


def chat_of(tokenizer: Tokenizer, extras: Extras) -> Chat:
    """Return what renders conversations for a model with this tokenizer and these extras."""
    templates = {template["name"]: template["template"] for template in chat_templates(extras)}
    return Chat(tokenizer, templates, {key: token for key, token in extras.tokenizer.items() if key.endswith("_token")})
