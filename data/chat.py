"""From a conversation to the text that a chat template writes for it, and to the tokens that the loss counts.

A `ValueError` says why a conversation cannot be trained on, and a `UserError` why none can.
"""

import json
import re
from collections.abc import Iterator, Mapping
from copy import deepcopy
from datetime import date
from functools import cached_property
from typing import Any, NamedTuple, NoReturn

import numpy as np
from jinja2 import TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment
from tokenizers import Encoding, normalizers, processors

from shardwright.data.conversations import Conversation, Message, arguments_of, function_of
from shardwright.data.tokenizer import Tokenizer
from shardwright.errors import UserError

_TODAY = date(2025, 1, 1)  # for templates that state the date, since a run's data must not depend on when it starts
_MARK = "\U0010fffe"  # within a special token that a message only spells. The tokenizer drops it after matching those
_AS_OPTION = "with +recipe_options.chat_template=FILE"
_TEXT_FIELDS = ("reasoning_content", "reasoning", "thinking", "refusal")  # that an answer may have beside its content
_THINK_TAG = re.compile(f"<{_MARK}?/?think>")
_QUESTION = {"role": "user", "content": "Question"}

Tools = list[Any] | None


class Example(NamedTuple):
    text: str
    answers: list[tuple[int, int]]  # where they start and stop in it


class CallStyle(NamedTuple):
    """How a template needs a message with tool calls to be spelled."""

    has_text_arguments: bool
    no_content: str | None


_CALL_STYLES = [CallStyle(as_text, no_content) for no_content in ("", None) for as_text in (False, True)]


class Chat:
    """Writes conversations as transformers' `apply_chat_template` does. Templates run in Jinja's sandbox."""

    def __init__(self, tokenizer: Tokenizer, templates: Mapping[str, str], token_names: Mapping[str, str]) -> None:
        """`templates` has the Jinja sources by name, and `token_names` the variables such as `bos_token`."""
        self.encoder = tokenizer.prompt_encoder()
        steps = [normalizers.Replace(_MARK, ""), self.encoder.normalizer]
        self.encoder.normalizer = normalizers.Sequence([step for step in steps if step is not None])
        self.encoder.post_processor = processors.Sequence([])  # the template writes the special tokens

        self._start = "".join(str(self.encoder.id_to_token(token)) for token in tokenizer.start_ids)
        self._end = tokenizer.end_token
        special = {n: token.content for n, token in self.encoder.get_added_tokens_decoder().items() if token.special}
        self._special_ids = [*special, tokenizer.end_id]
        self._special_tokens = tuple(sorted({*special.values(), self._end}, key=len, reverse=True))
        self._special = re.compile("|".join(map(re.escape, self._special_tokens)))
        self._names = {"bos_token": self._start or self._end, "eos_token": self._end, **token_names}
        self.facts = dict(templates), self._names

        jinja = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        jinja.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False} | options)
        jinja.globals |= {"raise_exception": _raise, "strftime_now": _TODAY.strftime}
        try:  # `generation` is a tag of transformers that writes nothing
            self._templates = {
                name: jinja.from_string(re.sub(r"(\{%-?\s*)(end)?generation\b", r"\1\2with", source))
                for name, source in templates.items()
            }
        except TemplateError as error:
            raise UserError(f"the chat template is not valid Jinja ({error}). Give another, {_AS_OPTION}") from None

    def examples(self, conversation: Conversation) -> list[Example]:
        """One for a conversation. Where the template rewrites earlier turns, an answer gets one of its own."""
        if not self._templates:
            if not conversation.is_plain_text:
                raise UserError(f"the model has no chat template for the examples' messages. Give one, {_AS_OPTION}")
            prompt, completion = (self._escaped(message["content"]) for message in conversation.messages)
            text = self._start + prompt + completion + self._end
            return [Example(text, [(len(self._start + prompt), len(text))])]

        tools = self._escaped(conversation.tools)
        style = self._call_styles[bool(tools)]
        messages = [self._escaped(_spelled(message, style)) for message in conversation.messages]
        found: list[Example] = []
        for number, message in enumerate(messages):
            if number < conversation.first_answer or message["role"] != "assistant" or message.get("weight") == 0:
                continue
            prompt, answer = self._turn(messages[: number + 1], tools)
            self._refuse_omissions(messages[: number + 1], tools)
            answer = answer.removesuffix(self._trailer).rstrip()
            earlier = found.pop().answers if found and (prompt + answer).startswith(found[-1].text) else []
            example = Example(prompt + answer, [*earlier, (len(prompt), len(prompt + answer))])
            # An answer that the template closes in plain text needs the end token only if the example ends with it.
            is_closed = self._plain_closing and answer.endswith(self._plain_closing)
            found.append(example if is_closed else self._ended(example))
        if not found:
            raise ValueError("it has no answer to learn. It needs a message with the role assistant")
        return [self._ended(example) for example in found]

    def marked_ids(self, example: Example, encoding: Encoding) -> np.ndarray:
        """Its tokens, with each that the loss leaves out as its complement, ~id."""
        ids, (starts, stops) = np.array(encoding.ids, "<i4"), np.array(encoding.offsets).T
        for place in np.flatnonzero(np.isin(ids, self._special_ids)):
            if _MARK in (spelled := example.text[starts[place] : stops[place]]):
                raise ValueError(f"this tokenizer cannot take {spelled.replace(_MARK, '')} as text. Remove it")
        counted = np.any([(stops > start) & (starts < stop) for start, stop in example.answers], axis=0)
        return np.where(counted, ids, ~ids)

    def _ended(self, example: Example) -> Example:
        """Make its last answer end with a special token, at which generation can stop."""
        *earlier, (start, _) = example.answers
        if example.text[start:].endswith(self._special_tokens):
            return example
        text = example.text + self._end
        return Example(text, [*earlier, (start, len(text))])

    def _turn(self, messages: list[Message], tools: Tools) -> tuple[str, str]:
        """The prompt as a chat would send it, and all that the template writes for the last message."""
        prompt, text = self._render(messages[:-1], tools, is_prompt=True), self._render(messages, tools)
        # Mistral's drops the system message once it is answered. The answer still follows the prompt's last marker.
        marker = prompt[max([0, *(token.start() for token in self._special.finditer(prompt))]) :]
        *before, answer = text.split(marker, prompt.count(marker)) if marker else [text]
        if marker and len(before) < prompt.count(marker):
            raise ValueError(f"the chat template changes a prompt once it is answered. Give another, {_AS_OPTION}")
        if word := _first_missing_word(messages[-1].get("content") or "", answer):
            raise ValueError(
                f"the chat template leaves out the content of an answer, at {word!r} in message {len(messages)}. "
                f"Remove that, or give another template, {_AS_OPTION}"
            )
        return prompt, answer

    def _refuse_omissions(self, messages: list[Message], tools: Tools) -> None:
        """A part of the last message is left out if the template writes the same text when that part changes."""
        for part, altered in _alterations(messages[-1]):
            try:
                is_left_out = self._render([*messages[:-1], altered], tools) == self._render(messages, tools)
            except ValueError:  # so the template does look at that part
                continue
            if is_left_out:
                raise ValueError(
                    f"the chat template leaves out {part} of message {len(messages)}. Remove that, or give another "
                    f"template, {_AS_OPTION}"
                )

    @cached_property
    def _closing(self) -> str:
        """All that the template writes after the content of an answer."""
        prompt, answer = self._turn([_QUESTION, {"role": "assistant", "content": "Answer"}], None)
        if "Question" not in prompt:
            raise ValueError(f"the chat template leaves out the user's message. Give another, {_AS_OPTION}")
        return answer.rpartition("Answer")[2]

    @cached_property
    def _trailer(self) -> str:
        """What the template writes after the special token that ends an answer."""
        end = self._special.search(self._closing)
        return self._closing[end.end() :] if end else ""

    @cached_property
    def _plain_closing(self) -> str:
        """The marker that ends an answer, if this tokenizer has no special token for it."""
        return "" if self._special.search(self._closing) else self._closing.strip()

    @cached_property
    def _call_styles(self) -> dict[bool, CallStyle]:
        """The first style in which the template writes a call properly, by whether the conversation offers tools."""
        properties = {"port": {"type": "string", "description": "A port."}}
        parameters = {"type": "object", "properties": properties, "required": ["port"]}
        tool = {"type": "function", "function": {"name": "tide", "description": "Tides.", "parameters": parameters}}
        return {
            bool(tools): next((style for style in _CALL_STYLES if self._writes_a_call(style, tools)), _CALL_STYLES[0])
            for tools in (None, [tool])
        }

    def _writes_a_call(self, style: CallStyle, tools: Tools) -> bool:
        arguments = {"port": "Brest"}
        call = {"id": "call00001", "type": "function", "function": {"name": "tide", "arguments": arguments}}
        try:
            text = self._render([_QUESTION, _spelled({"role": "assistant", "tool_calls": [call]}, style)], tools)
        except ValueError:
            return False
        in_pythons_notation, escaped_twice = repr(arguments), json.dumps(json.dumps(arguments))
        return "Brest" in text and in_pythons_notation not in text and escaped_twice not in text

    def _escaped(self, value: Any) -> Any:
        """A message that spells a special token must not end there."""
        if isinstance(value, dict):
            return {self._escaped(key): self._escaped(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._escaped(item) for item in value]
        if not isinstance(value, str):
            return value
        value.encode()  # which refuses half a character
        return self._special.sub(lambda token: token[0][0] + _MARK + token[0][1:], value)

    def _render(self, messages: list[Message], tools: Tools, is_prompt: bool = False) -> str:
        name = "tool_use" if tools and "tool_use" in self._templates else "default"
        inputs = {"messages": messages, "tools": tools, "documents": None, **self._names}
        try:
            return self._templates[name].render(**inputs, add_generation_prompt=is_prompt)
        except Exception as error:  # a template may fail in any way that an expression can
            raise ValueError(f"the chat template refuses it ({error})") from None


def _raise(message: str) -> NoReturn:
    raise TemplateError(message)


def _spelled(message: Message, style: CallStyle) -> Message:
    """The message as a template needs it. Tables give a message the fields that it lacks as null or an empty list."""
    message = {key: value for key, value in message.items() if value not in (None, [])}
    if "tool_calls" not in message:
        return message
    message["content"] = message.get("content") or style.no_content
    message["tool_calls"] = deepcopy(message["tool_calls"])
    for call in message["tool_calls"] if isinstance(message["tool_calls"], list) else ():
        function, arguments = function_of(call), arguments_of(call)
        if not style.has_text_arguments:
            function["arguments"] = arguments
        elif not (arguments and isinstance(function["arguments"], str)):
            function["arguments"] = json.dumps(arguments, ensure_ascii=False, default=str)
    return message


def _first_missing_word(content: str, answer: str) -> str | None:
    """Only the words must be there, in order: templates trim text, and mark reasoning in their own way."""
    position = 0
    for word in [] if content.strip() in answer else re.findall(r"\w+", _THINK_TAG.sub(" ", content)):
        if (position := answer.find(word, position)) < 0:
            return word
        position += len(word)
    return None


def _alterations(message: Message) -> Iterator[tuple[str, Message]]:
    """For each part of an answer beside its content: its name, and the message with only that part changed."""
    for field in _TEXT_FIELDS:
        if str(text := message.get(field, "")).strip():
            # A dataset may repeat the reasoning under several names, of which a template reads one.
            yield f"the {field}", message | {name: f"{text}x" for name in _TEXT_FIELDS if message.get(name) == text}
    calls = message.get("tool_calls", [])
    if not isinstance(calls, list):
        yield "the tool calls", message | {"tool_calls": {"x": calls}}
        return
    for number, call in enumerate(calls):
        function = function_of(call)
        changes: dict[str, Message] = {f"tool call {number + 1}": {"name": f"{function.get('name')}x"}}
        if arguments := arguments_of(call):
            more = {f"{key}x": value for key, value in arguments.items()}
            spelled = json.dumps(more) if isinstance(function["arguments"], str) else more
            changes[f"the arguments of tool call {number + 1}"] = {"arguments": spelled}
        for part, change in changes.items():
            altered = deepcopy(message)
            function_of(altered["tool_calls"][number]).update(change)
            yield part, altered
