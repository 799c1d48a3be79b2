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
from jinja2 import Template, TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment
from tokenizers import Encoding, normalizers, processors

from shardwright.data.conversations import Conversation, Message, arguments_of, conversation_of, function_of
from shardwright.data.records import Row
from shardwright.data.tokenizer import Tokenizer
from shardwright.data.tokenizer_training import TURN_END, TURN_START
from shardwright.errors import UserError

_TODAY = date(2025, 1, 1)  # Some templates state the date, and a run's data must not depend on when it starts.
# This breaks up a special token that a message only spells. The tokenizer drops it after it has matched the real ones.
_ESCAPE = "\U0010fffe"
_AS_OPTION = "with +recipe_options.chat_template=FILE"
ADDING_CHAT_TOKENS = f"""'data.add_special_tokens=["{TURN_START}","{TURN_END}"]'"""
_TEXT_FIELDS = ("reasoning_content", "reasoning", "thinking", "refusal")  # An answer may have these too.
_THINK_TAG = re.compile(f"<{_ESCAPE}?/?think>")
_QUESTION = {"role": "user", "content": "Question"}

Tools = list[Any] | None


class Example(NamedTuple):
    """A rendered conversation."""

    text: str
    answers: list[tuple[int, int]]  # Each pair says where in the text an answer to learn starts and stops.


class _Turn(NamedTuple):
    """What a template writes for a conversation that ends with an answer."""

    prompt: str  # This is the text that a chat would send before the answer.
    answer: str  # This is all that the template writes for the last message.
    rendered: str  # This is the whole conversation.


class CallStyle(NamedTuple):
    """How a template needs a message with tool calls to be spelled."""

    has_text_arguments: bool  # The arguments are JSON text, and not an object.
    no_content: str | None  # This is the content of a message that has only tool calls.


_CALL_STYLES = [CallStyle(as_text, no_content) for no_content in ("", None) for as_text in (False, True)]


class Chat:
    """A model's chat templates, which render conversations as transformers' `apply_chat_template` does.

    `templates` has the Jinja sources by name, and `token_names` the variables such as `bos_token`. Templates run in
    Jinja's sandbox.
    """

    def __init__(self, tokenizer: Tokenizer, templates: Mapping[str, str], token_names: Mapping[str, str]) -> None:
        self.encoder = tokenizer.prompt_encoder()
        steps = [normalizers.Replace(_ESCAPE, ""), self.encoder.normalizer]
        self.encoder.normalizer = normalizers.Sequence([step for step in steps if step is not None])
        self.encoder.post_processor = processors.Sequence([])  # The template writes the special tokens.

        self._start = "".join(str(self.encoder.id_to_token(token)) for token in tokenizer.start_ids)
        self._end = tokenizer.end_token
        added_tokens = self.encoder.get_added_tokens_decoder()
        special = {token_id: token.content for token_id, token in added_tokens.items() if token.special}
        self._special_ids = [*special, tokenizer.end_id]
        self._special_tokens = tuple(sorted({*special.values(), self._end}, key=len, reverse=True))
        self._special_pattern = re.compile("|".join(map(re.escape, self._special_tokens)))
        self._token_names = {"bos_token": self._start or self._end, "eos_token": self._end, **token_names}
        self._templates = _compile(templates)
        self.cache_key = dict(templates), self._token_names  # A rendering depends on these and on the tokenizer.

    def examples(self, conversation: Conversation) -> list[Example]:
        """Render a conversation as one example. Where the template rewrites earlier turns, an answer gets its own."""
        if not self._templates:
            return [self._plain_example(conversation)]
        tools = self._escaped(conversation.tools)
        style = self._call_styles[bool(tools)]
        messages = [self._escaped(_in_style(message, style)) for message in conversation.messages]
        examples: list[Example] = []
        for number, message in enumerate(messages):
            if number < conversation.first_answer or message["role"] != "assistant" or message.get("weight") == 0:
                continue
            prompt, answer, rendered = self._render_turn(messages[: number + 1], tools)
            self._refuse_omissions(messages[: number + 1], tools, rendered)
            answer = answer.removesuffix(self._trailer).rstrip()
            text = prompt + answer
            continues_last = examples and text.startswith(examples[-1].text)
            earlier_answers = examples.pop().answers if continues_last else []
            example = Example(text, [*earlier_answers, (len(prompt), len(text))])
            # An answer that the template closes in plain text needs the end token only if the example ends with it.
            is_closed = self._plain_closing and answer.endswith(self._plain_closing)
            examples.append(example if is_closed else self._with_stop_token(example))
        if not examples:
            raise ValueError("it has no answer to learn. It needs a message with the role assistant")
        return [self._with_stop_token(example) for example in examples]

    def answer_end_id(self) -> int:
        """Return the token with which a trained model ends its turn."""
        (example,) = self.examples(conversation_of(Row({"prompt": "Hello", "completion": "Hi"})))
        return self.encoder.encode(example.text).ids[-1]

    def prompt_ids(self, messages: list[Message]) -> list[int]:
        """Return the tokens after which a model writes its answer to the last message."""
        return self.encoder.encode(self._render(self._escaped(messages), None, is_prompt=True)).ids

    def marked_ids(self, example: Example, encoding: Encoding) -> np.ndarray:
        """Return an example's token ids, with those that the loss leaves out as their complement, ~id."""
        ids = np.array(encoding.ids, "<i4")
        starts, stops = np.array(encoding.offsets).T
        for position in np.flatnonzero(np.isin(ids, self._special_ids)):
            spelling = example.text[starts[position] : stops[position]]
            if _ESCAPE in spelling:
                raise ValueError(f"this tokenizer cannot take {spelling.replace(_ESCAPE, '')} as text. Remove it")
        counted = np.any([(stops > start) & (starts < stop) for start, stop in example.answers], axis=0)
        return np.where(counted, ids, ~ids)

    def _plain_example(self, conversation: Conversation) -> Example:
        """Join a prompt and its completion, for a model that has no chat template."""
        if not conversation.is_plain_text:
            has_tokens = {TURN_START, TURN_END} <= {*self._special_tokens}
            setting = "+recipe_options.chat_template=chatml" if has_tokens else ADDING_CHAT_TOKENS
            raise UserError(
                f"the model has no chat template for the examples' messages. Give one, {_AS_OPTION}, or use ChatML, "
                f"with {setting}"
            )
        prompt, completion = (self._escaped(message["content"]) for message in conversation.messages)
        text = self._start + prompt + completion + self._end
        return Example(text, [(len(self._start + prompt), len(text))])

    def _with_stop_token(self, example: Example) -> Example:
        """Make the example's last answer end with a special token, at which generation can stop."""
        *earlier, (start, _) = example.answers
        if example.text[start:].endswith(self._special_tokens):
            return example
        text = example.text + self._end
        return Example(text, [*earlier, (start, len(text))])

    def _render_turn(self, messages: list[Message], tools: Tools) -> _Turn:
        """Render messages that end with an answer, and find where that answer begins."""
        prompt = self._render(messages[:-1], tools, is_prompt=True)
        rendered = self._render(messages, tools)
        # The prompt need not be a prefix: Mistral's template drops the system message once it is answered. But the
        # answer still follows the prompt's last marker, which is its text from its last special token on.
        marker_start = max((token.start() for token in self._special_pattern.finditer(prompt)), default=0)
        marker = prompt[marker_start:]
        answer = rendered
        if marker:
            *before, answer = rendered.split(marker, prompt.count(marker))
            if len(before) < prompt.count(marker):
                raise ValueError(f"the chat template changes a prompt once it is answered. Give another, {_AS_OPTION}")
        if word := _first_missing_word(messages[-1].get("content") or "", answer):
            raise ValueError(
                f"the chat template leaves out the content of an answer, at {word!r} in message {len(messages)}. "
                f"Remove that, or give another template, {_AS_OPTION}"
            )
        return _Turn(prompt, answer, rendered)

    def _refuse_omissions(self, messages: list[Message], tools: Tools, rendered: str) -> None:
        """Refuse a part of the last message that is left out: changing it gives the same `rendered` text."""
        for part, altered in _alterations(messages[-1]):
            try:
                is_left_out = self._render([*messages[:-1], altered], tools) == rendered
            except ValueError:  # So the template does look at that part.
                continue
            if is_left_out:
                raise ValueError(
                    f"the chat template leaves out {part} of message {len(messages)}. Remove that, or give another "
                    f"template, {_AS_OPTION}"
                )

    @cached_property
    def _closing(self) -> str:
        """All that the template writes after the content of an answer."""
        prompt, answer, _ = self._render_turn([_QUESTION, {"role": "assistant", "content": "Answer"}], None)
        if "Question" not in prompt:
            raise ValueError(f"the chat template leaves out the user's message. Give another, {_AS_OPTION}")
        return answer.rpartition("Answer")[2]

    @cached_property
    def _trailer(self) -> str:
        """What the template writes after the special token that ends an answer."""
        end = self._special_pattern.search(self._closing)
        return self._closing[end.end() :] if end else ""

    @cached_property
    def _plain_closing(self) -> str:
        """The marker that ends an answer, if this tokenizer has no special token for it."""
        return "" if self._special_pattern.search(self._closing) else self._closing.strip()

    @cached_property
    def _call_styles(self) -> dict[bool, CallStyle]:
        """The first style in which the template writes a call properly, by whether the conversation offers tools."""
        properties = {"port": {"type": "string", "description": "A port."}}
        parameters = {"type": "object", "properties": properties, "required": ["port"]}
        tool = {"type": "function", "function": {"name": "tide", "description": "Tides.", "parameters": parameters}}
        return {False: self._first_working_style(None), True: self._first_working_style([tool])}

    def _first_working_style(self, tools: Tools) -> CallStyle:
        return next((style for style in _CALL_STYLES if self._writes_a_call(style, tools)), _CALL_STYLES[0])

    def _writes_a_call(self, style: CallStyle, tools: Tools) -> bool:
        """Tell whether the template writes a call's arguments, neither as Python nor as doubly escaped JSON."""
        arguments = {"port": "Brest"}
        call = {"id": "call00001", "type": "function", "function": {"name": "tide", "arguments": arguments}}
        try:
            text = self._render([_QUESTION, _in_style({"role": "assistant", "tool_calls": [call]}, style)], tools)
        except ValueError:
            return False
        return "Brest" in text and repr(arguments) not in text and json.dumps(json.dumps(arguments)) not in text

    def _escaped(self, value: Any) -> Any:
        """Break up the special tokens that a message's texts spell, so that the message does not end there."""
        if isinstance(value, dict):
            return {self._escaped(key): self._escaped(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._escaped(item) for item in value]
        if not isinstance(value, str):
            return value
        value.encode()  # This raises for half a character.
        return self._special_pattern.sub(lambda token: token[0][0] + _ESCAPE + token[0][1:], value)

    def _render(self, messages: list[Message], tools: Tools, is_prompt: bool = False) -> str:
        name = "tool_use" if tools and "tool_use" in self._templates else "default"
        inputs = {"messages": messages, "tools": tools, "documents": None, **self._token_names}
        try:
            return self._templates[name].render(**inputs, add_generation_prompt=is_prompt)
        except Exception as error:  # A template may fail in any way that an expression can.
            raise ValueError(f"the chat template refuses it ({error})") from None


def _compile(templates: Mapping[str, str]) -> dict[str, Template]:
    """Compile Jinja sources with the filters and functions that transformers gives a chat template."""
    jinja = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
    jinja.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False} | options)
    jinja.globals |= {"raise_exception": _raise, "strftime_now": _TODAY.strftime}
    try:  # `generation` is a tag of transformers that writes nothing, and neither does `with`.
        return {
            name: jinja.from_string(re.sub(r"(\{%-?\s*)(end)?generation\b", r"\1\2with", source))
            for name, source in templates.items()
        }
    except TemplateError as error:
        raise UserError(f"the chat template is not valid Jinja ({error}). Give another, {_AS_OPTION}") from None


def _raise(message: str) -> NoReturn:
    raise TemplateError(message)


def _in_style(message: Message, style: CallStyle) -> Message:
    """Return a message as a template needs it, without the null or empty fields that tables fill in."""
    message = {key: value for key, value in message.items() if value not in (None, [])}
    if "tool_calls" not in message:
        return message
    message["content"] = message.get("content") or style.no_content
    message["tool_calls"] = deepcopy(message["tool_calls"])
    for call in message["tool_calls"] if isinstance(message["tool_calls"], list) else ():
        function = function_of(call)
        arguments = arguments_of(call)
        if not style.has_text_arguments:
            function["arguments"] = arguments
        elif not (arguments and isinstance(function["arguments"], str)):
            function["arguments"] = json.dumps(arguments, ensure_ascii=False, default=str)
    return message


def _first_missing_word(content: str, answer: str) -> str | None:
    """Return the first word of a message's content that its rendered answer lacks, if there is one.

    Only the words must be there, in order, because templates trim text and mark reasoning in their own way.
    """
    if content.strip() in answer:
        return None
    position = 0
    for word in re.findall(r"\w+", _THINK_TAG.sub(" ", content)):
        position = answer.find(word, position)
        if position < 0:
            return word
        position += len(word)
    return None


def _alterations(message: Message) -> Iterator[tuple[str, Message]]:
    """Yield the name of each part of an answer beside its content, and the message with only that part changed."""
    for field in _TEXT_FIELDS:
        text = message.get(field, "")
        if str(text).strip():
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
            renamed = {f"{key}x": value for key, value in arguments.items()}
            spelled = json.dumps(renamed) if isinstance(function["arguments"], str) else renamed
            changes[f"the arguments of tool call {number + 1}"] = {"arguments": spelled}
        for part, change in changes.items():
            altered = deepcopy(message)
            function_of(altered["tool_calls"][number]).update(change)
            yield part, altered
