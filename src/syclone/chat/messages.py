"""Validates and normalizes messages in OpenAI's format."""

import json
from collections import deque
from collections.abc import Iterator, Mapping, ValuesView
from typing import Any

from syclone.errors import InputError
from syclone.tokenizer.tokenizer import require_unicode

ROLES = ("system", "developer", "user", "assistant", "tool")

type Message = dict[str, Any]


def normalize_messages(messages: object) -> list[Message]:
    """Return a deep copy of `messages` in the form that chat templates expect."""
    return [_normalize_message(message) for message in copy_object_list(messages, "messages")]


def require_continuable(messages: list[Message]) -> None:
    """Raise `InputError` unless the last of the normalized `messages` can be continued."""
    if messages[-1]["role"] != "assistant" or "tool_calls" in messages[-1]:
        raise InputError(
            "continue_final_message requires a final assistant message without tool_calls"
        )


def copy_object_list(values: object, label: str) -> list[dict[str, Any]]:
    """Deep-copy a non-empty list of JSON objects. `label` names it in errors."""
    copy = copy_json_data(values, label)
    if not copy or not isinstance(copy, list) or not all(isinstance(item, dict) for item in copy):
        raise InputError(f"{label} must be a list of one or more objects")
    return copy


def copy_json_data(value: object, label: str) -> Any:
    """Deep-copy `value` into JSON types with valid Unicode, which `JinjaRenderer` relies on."""
    try:
        text = json.dumps(value, ensure_ascii=False, default=_convert_collection)
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"{label} must be JSON data: {error}") from error
    require_unicode(text)
    return json.loads(text)


def _convert_collection(value: object) -> object:
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, Iterator | ValuesView | deque):
        return list(value)
    raise TypeError(f"{type(value).__name__} is not a dict, list, string or number")


def _normalize_message(message: Message) -> Message:
    role = message.get("role")
    if role not in ROLES:
        raise InputError(f"a message's role must be one of {', '.join(ROLES)}, not {role!r}")
    # Templates test for the presence of a key, so keys with empty values are removed.
    result = {key: value for key, value in message.items() if value not in (None, [])}
    result["content"] = _flatten_content(result.get("content", ""))
    if "tool_calls" in result:
        calls = copy_object_list(result["tool_calls"], "tool_calls")
        result["tool_calls"] = list(map(_decode_call_arguments, calls))
    return result


def _flatten_content(content: object) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise InputError("a message's content must be a string, a list of parts or null")
    for part in copy_object_list(content, "a message's content"):
        if part.get("type") != "text":
            raise InputError(f"content of type {part.get('type')!r} is not supported, only text")
        if not isinstance(part.get("text"), str):
            raise InputError("a text part must have a string under 'text'")
    return "\n".join(part["text"] for part in content)


def _decode_call_arguments(call: dict[str, Any]) -> dict[str, Any]:
    """OpenAI encodes a call's arguments as a JSON string, but templates expect an object."""
    function = call.get("function")
    if not isinstance(function, dict) or not isinstance(function.get("arguments"), str):
        return call
    try:
        arguments = json.loads(function["arguments"] or "{}")
    except (ValueError, RecursionError):
        return call  # A truncated call is passed on as the model generated it.
    return call | {"function": function | {"arguments": copy_json_data(arguments, "arguments")}}
