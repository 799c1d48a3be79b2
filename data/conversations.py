"""From a record in OpenAI's, ShareGPT's, Alpaca's or the prompt-completion shape to one kind of conversation.

A `ValueError` says what is wrong with a record.
"""

import json
from contextlib import suppress
from typing import Any, NamedTuple

from shardwright.data.records import Row, parse_if_text

Message = dict[str, Any]

FIELDS = (
    *("messages", "conversations", "prompt", "completion", "instruction", "input", "output", "history"),
    *("system", "tools", "functions"),
)
ROLES = ("system", "user", "assistant", "tool")
_ROLE_ALIASES = {
    "developer": "system",
    "human": "user",
    "gpt": "assistant",
    "function": "tool",
    "observation": "tool",
}
_TEXT_PARTS = ("text", "input_text", "output_text")


class Conversation(NamedTuple):
    """A fine-tuning record in OpenAI's shape."""

    messages: list[Message]  # Their hash decides what is held out, so they keep all their fields.
    first_answer: int  # This is the number of the first message that may be an answer to learn.
    tools: list[Any] | None = None
    is_plain_text: bool = False  # A prompt and its completion need no chat template.


def conversation_of(row: Row) -> Conversation:
    """Convert a record of any supported shape, and check its messages."""
    record = _known_fields(row)
    messages, first_answer = _messages(record)
    if not isinstance(messages, list) or not all(isinstance(message, dict) for message in messages):
        raise ValueError('messages must be a list such as [{"role": "user", "content": "..."}]')
    if record.get("system"):
        messages = [{"role": "system", "content": record["system"]}, *messages]
        first_answer += 1
    messages = [_normalize_message(message, number) for number, message in enumerate(messages, 1)]
    is_plain_text = isinstance(record.get("completion"), str) and len(messages) == 2
    return Conversation(messages, first_answer, _tools(record), is_plain_text)


def arguments_of(call: Message) -> dict[str, Any]:
    """Return the arguments of a tool call as an object. OpenAI's API writes them as JSON text."""
    arguments = parse_if_text(function_of(call).get("arguments"), "the arguments of a tool call")
    if not isinstance(arguments, dict | None):
        raise ValueError("the arguments of a tool call must be a JSON object")
    return arguments or {}


def function_of(call: Message) -> Message:
    """Return the part of a tool call that has its name and arguments. Some datasets do not nest it."""
    return call["function"] if isinstance(call.get("function"), dict) else call


def _known_fields(row: Row) -> dict[str, Any]:
    """Return the `FIELDS` that a row has, and refuse a row of no supported shape."""
    record = {name: row.get(name) for name in FIELDS}
    record["messages"] = parse_if_text(record["messages"], "messages")
    if row.is_all_text:
        with suppress(ValueError):  # If they are not JSON, they are plain text.
            sides = {name: parse_if_text(record[name], name) for name in ("prompt", "completion")}
            if all(map(_has_messages, sides.values())):
                record |= sides
    record = {name: value for name, value in record.items() if value is not None}
    if not _shape_of(record):
        raise ValueError(
            "it needs either messages, or prompt and completion, or ShareGPT's conversations, or Alpaca's instruction "
            f"and output, and has {sorted(name for name in row.fields if row.fields[name] is not None) or 'no fields'}"
        )
    return record


def _has_messages(value: Any) -> bool:
    return isinstance(value, list) and any(isinstance(item, dict) and "role" in item for item in value)


def _shape_of(record: dict[str, Any]) -> str | None:
    """Return the field that holds the answers, which tells the record's shape, or None if there is none."""
    if "messages" in record:
        return None if "completion" in record else "messages"
    if "prompt" in record and "completion" in record:
        return "completion"
    if record.get("conversations"):
        return "conversations"
    return "output" if "instruction" in record and "output" in record else None


def _messages(record: dict[str, Any]) -> tuple[Any, int]:
    """Return a record's messages, and the number of the first that may be an answer to learn."""
    shape = _shape_of(record)
    if shape == "output":
        return _from_alpaca(record), 0
    if shape != "completion":
        return parse_if_text(record[str(shape)], str(shape)), 0
    prompt, completion = record["prompt"], record["completion"]
    if isinstance(prompt, str) and isinstance(completion, str):
        return _exchange(prompt, completion), 1
    if not (isinstance(prompt, list) and isinstance(completion, list)):
        raise ValueError("prompt and completion must both be text, or both lists of messages")
    return prompt + completion, len(prompt)


def _exchange(question: Any, answer: Any) -> list[Message]:
    return [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]


def _from_alpaca(record: dict[str, Any]) -> list[Message]:
    """Convert an Alpaca record. As in LLaMA-Factory, a line break joins instruction and input, after `history`."""
    parts = [record["instruction"], record.get("input", "")]
    history = parse_if_text(record.get("history"), "history") or []
    if not all(isinstance(part, str) for part in parts):
        raise ValueError("instruction and input must be text")
    if not isinstance(history, list) or not all(isinstance(turn, list) and len(turn) == 2 for turn in history):
        raise ValueError('history must be a list such as [["question", "answer"]]')
    turns = [*history, ["\n".join(filter(None, parts)), record["output"]]]
    return [message for turn in turns for message in _exchange(*turn)]


def _normalize_message(given: Message, number: int) -> Message:
    """Convert a message to OpenAI's present shape, and check it. `number` counts from 1, for errors."""
    message = _from_sharegpt(given) if given.get("role") is None and "from" in given else dict(given)
    role = message.get("role")
    if isinstance(role, str):
        role = message["role"] = _ROLE_ALIASES.get(role.lower(), role.lower())
    if role not in ROLES:
        raise ValueError(f"message {number} has the role {role!r}, and not {' or '.join(ROLES)}")
    if isinstance(message.get("content"), list):
        message["content"] = _join_parts(message["content"], number)
    if isinstance(message.get("tool_calls"), str):
        message["tool_calls"] = parse_if_text(message["tool_calls"], f"tool_calls of message {number}")
    if message.get("function_call") and not message.get("tool_calls"):  # OpenAI's earlier spelling
        message["tool_calls"] = _as_functions(message.pop("function_call"), f"function_call of message {number}")

    content = message.get("content")
    calls = message.get("tool_calls")
    for call in calls if isinstance(calls, list) else ():
        if not (isinstance(call, dict) and function_of(call).get("name")):
            raise ValueError(f"each tool call of message {number} must be an object with the name of its function")
    if not isinstance(content, str) and not (content is None and calls):
        raise ValueError(f"the content of message {number} must be text")
    if role == "assistant" and not (content or "").strip() and not calls:
        raise ValueError(f"it has no answer in message {number}, which is empty")
    if message.get("weight") not in (None, 0, 1):
        raise ValueError(f"the weight of message {number} must be 0 or 1")
    return message


def _from_sharegpt(turn: Message) -> Message:
    rest = {key: value for key, value in turn.items() if key not in ("from", "value")}
    if turn["from"] == "function_call":
        return rest | {"role": "assistant", "content": "", "function_call": turn.get("value")}
    return rest | {"role": turn["from"], "content": turn.get("value")}


def _join_parts(parts: list[Any], number: int) -> str:
    """Return the text of a content that is given in parts."""
    for part in parts:
        if not (isinstance(part, dict) and part.get("type") in _TEXT_PARTS and isinstance(part.get("text"), str)):
            kind = part.get("type") if isinstance(part, dict) else None
            raise ValueError(f"the content of message {number} must be text, and has a part of the type {kind!r}")
    return "".join(part["text"] for part in parts)


def _tools(record: dict[str, Any]) -> list[Any] | None:
    """Return the tools that a record offers, as `tools` or in OpenAI's earlier spelling, `functions`."""
    tools = _objects(record.get("tools"), "tools")
    return tools or _as_functions(record.get("functions"), "functions") or None


def _as_functions(value: Any, name: str) -> list[Message]:
    return [{"type": "function", "function": function} for function in _objects(value, name)]


def _objects(value: Any, name: str) -> list[Message]:
    """Return one object, or a list of them, as a list. The whole, or any of its items, may be JSON text."""
    value = parse_if_text(value, name) or []
    items = [parse_if_text(item, name) for item in (value if isinstance(value, list) else [value])]
    if not all(isinstance(item, dict) for item in items):
        raise ValueError(f"{name} must be a list of objects, and not {json.dumps(value, default=str)[:40]}")
    return items
