"""Adapts a conversation to a chat template, so that the text of every message is rendered.

What a template supports is found by rendering a *probe*: the conversation, with a unique marker
as the content of each message.
"""

import json
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import combinations, groupby, takewhile
from typing import Any

from syclone.chat.messages import Message
from syclone.errors import InputError

type MessageRenderer = Callable[[list[Message]], str | None]
"""Returns the prompt's text, or `None` if the template rejects the messages."""
type _Rewrite = Callable[[list[Message]], list[Message]]

_SYSTEM_ROLES = ("system", "developer")


def create_marker(index: int) -> str:
    """Return a marker of digits only, which no escaping or change of case modifies."""
    return f"73914{index:07}"


def adapt_history(messages: list[Message], render: MessageRenderer) -> list[Message]:
    """Return normalized `messages` with the fewest rewrites after which `render` omits no text.

    If the template rejects every rewrite, they are returned for the caller to report its error.
    """
    if _omits_text_beside_calls(messages, render):
        messages = _separate_text_from_calls(messages)
    probe, roles_by_marker = [], {}
    for index, message in enumerate(_shorten_history(messages)):
        # Templates may treat the text beside a call as reasoning, and omit it from earlier turns.
        if message["content"] and "tool_calls" not in message:
            roles_by_marker[create_marker(index)] = message["role"]
            message = message | {"content": create_marker(index)}
        probe.append(message)
    omitted_role = None
    for rewrites, candidate in _generate_candidates(probe):
        if (text := render(candidate)) is None:
            continue
        omitted_role = next(
            (r for marker, r in roles_by_marker.items() if marker not in text), None
        )
        if omitted_role is None:
            return _apply_rewrites(rewrites, messages)
    if omitted_role and _renders_markers(render):
        raise InputError(
            f"the chat template would omit a message with the role {omitted_role!r}: "
            "it does not support that role at that position"
        )
    return messages


def _renders_markers(render: MessageRenderer) -> bool:
    """Probes are inconclusive for a template that renders only messages with certain content."""
    marker = create_marker(0)
    return marker in (render([{"role": "user", "content": marker}]) or "")


def _shorten_history(messages: list[Message]) -> list[Message]:
    """Remove repeated turns and repeated rounds of tool calls, which add nothing to a probe."""
    turns = _split_before(messages, lambda message: message["role"] == "user")
    return _join_without_repeats([
        _join_without_repeats(_split_before(turn, lambda message: "tool_calls" in message))
        for turn in turns
    ])  # fmt: skip


def _split_before(
    messages: list[Message], predicate: Callable[[Message], bool]
) -> list[list[Message]]:
    groups: list[list[Message]] = []
    for message in messages:
        if not groups or predicate(message):
            groups.append([])
        groups[-1].append(message)
    return groups


def _join_without_repeats(groups: list[list[Message]]) -> list[Message]:
    """Keep the last group, and two of each structure, since a repetition can be the error."""
    counts: Counter[tuple[Any, ...]] = Counter()
    result = []
    for group in groups[:-1]:
        structure = tuple((m["role"], bool(m["content"]), "tool_calls" in m) for m in group)
        counts[structure] += 1
        if counts[structure] <= 2:
            result += group
    return result + groups[-1]


def _generate_candidates(
    messages: list[Message],
) -> Iterator[tuple[tuple[_Rewrite, ...], list[Message]]]:
    """Yield each distinct result of a subset of the rewrites, smallest subset first."""
    available = (
        _merge_system_prefix,
        _convert_late_system,
        _convert_all_system,
        _alternate_roles,
        _encode_call_arguments,
    )
    subsets = (c for size in range(len(available) + 1) for c in combinations(available, size))
    candidates = []
    # Losing the role of the first system message is the last resort.
    for rewrites in sorted(subsets, key=lambda subset: _convert_all_system in subset):
        if (candidate := _apply_rewrites(rewrites, messages)) not in candidates:
            candidates.append(candidate)
            yield rewrites, candidate


def _apply_rewrites(rewrites: tuple[_Rewrite, ...], messages: list[Message]) -> list[Message]:
    for rewrite in rewrites:
        messages = rewrite(messages)
    return messages


def _omits_text_beside_calls(messages: list[Message], render: MessageRenderer) -> bool:
    message = next((m for m in messages if m["content"] and "tool_calls" in m), None)
    if message is None:
        return False
    marker, call = create_marker(0), message["tool_calls"][0]
    text = render([
        {"role": "user", "content": "question"},
        {"role": "assistant", "content": marker, "tool_calls": [call]},
        {"role": "tool", "content": "result", "tool_call_id": call.get("id")},
    ])  # fmt: skip
    return text is not None and marker not in text


def _separate_text_from_calls(messages: list[Message]) -> list[Message]:
    result = []
    for message in messages:
        if message["content"] and "tool_calls" in message:
            result.append({"role": message["role"], "content": message["content"]})
            message = message | {"content": ""}
        result.append(message)
    return result


def _is_system(message: Message) -> bool:
    return message["role"] in _SYSTEM_ROLES


def _merge_messages(messages: list[Message]) -> Message:
    content = "\n\n".join(message["content"] for message in messages if message["content"])
    return messages[-1] | {"role": messages[0]["role"], "content": content}


def _merge_system_prefix(messages: list[Message]) -> list[Message]:
    prefix = list(takewhile(_is_system, messages))
    return [_merge_messages(prefix), *messages[len(prefix) :]] if prefix else messages


def _convert_late_system(messages: list[Message]) -> list[Message]:
    """Moving them to the start instead would invalidate the cached prefix of the prompt."""
    prefix = list(takewhile(_is_system, messages))
    return prefix + _convert_all_system(messages[len(prefix) :])


def _convert_all_system(messages: list[Message]) -> list[Message]:
    """Give system messages the user role, and keep them from separating calls and results."""
    result: list[Message] = []
    pending: list[Message] = []
    for message in messages:
        if _is_system(message):
            pending.append(message | {"role": "user"})
        elif message["role"] == "tool":
            result.append(message)
        else:
            result += *pending, message
            pending = []
    return result + pending


def _alternate_roles(messages: list[Message]) -> list[Message]:
    """Make user and assistant messages alternate, not counting tool calls and their results."""
    result: list[Message] = []
    previous_index = None  # Of the last counted message in `result`.
    for role, group in groupby(messages, lambda m: None if "tool_calls" in m else m["role"]):
        if role not in ("user", "assistant"):
            result += group
            continue
        run = list(group)
        previous_role = None if previous_index is None else result[previous_index]["role"]
        if previous_index is not None and role == previous_role == "assistant":
            run.insert(0, result.pop(previous_index))
        elif role == (previous_role or "assistant"):
            # Some templates reject an empty message.
            result.append({"role": "assistant" if role == "user" else "user", "content": " "})
        previous_index = len(result)
        result.append(_merge_messages(run))
    return result


def _encode_call_arguments(messages: list[Message]) -> list[Message]:
    """Some templates expect the arguments of a call as a JSON string, as in OpenAI's format."""

    def encode_call(call: dict[str, Any]) -> dict[str, Any]:
        match call:
            case {"function": {"arguments": dict(arguments)} as function}:
                text = json.dumps(arguments, ensure_ascii=False)
                return call | {"function": {**function, "arguments": text}}
        return call

    return [
        message | {"tool_calls": list(map(encode_call, message["tool_calls"]))}
        if "tool_calls" in message
        else message
        for message in messages
    ]
