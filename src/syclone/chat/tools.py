"""Validates tool definitions, and adapts earlier calls to what each template can render."""

import hashlib
import re
from dataclasses import dataclass
from typing import Any

from syclone.chat.messages import Message, copy_object_list
from syclone.chat.stream_reader import dump_json
from syclone.chat.tool_formats import HARMONY, TOOL_NAME, ToolCallFormat
from syclone.errors import InputError
from syclone.structured_output.grammar import require_enforceable
from syclone.structured_output.json_schema import prepare_schema, relax_schema
from syclone.structured_output.schema_rewrite import Schema

MAX_TOOLS = 512
_GENERIC_TOOL_PROMPT = """You can call these functions:
{tools}

To call one, write its name and its arguments as JSON, in this form:
{example}"""
_INLINE_RESULT_PROMPT = "\nIts result then comes between <tool_response> and </tool_response>."


@dataclass(frozen=True)
class Tool:
    definition: dict[str, Any]
    """In OpenAI's format, with the description and parameters that templates require."""
    is_strict: bool
    """Whether its whole schema must be enforced."""


def parse_tools(tools: object) -> dict[str, Tool]:
    """Validate OpenAI `tools`, and index them by name."""
    tools_by_name: dict[str, Tool] = {}
    for tool in copy_object_list(tools, "tools") if tools else []:
        function = tool.get("function")
        if tool.get("type", "function") != "function" or not isinstance(function, dict):
            raise InputError("a tool must have the type 'function', and an object under that key")
        name = function.get("name")
        if not isinstance(name, str) or not re.fullmatch(TOOL_NAME.regex, name):
            raise InputError("a tool's name must be 1 to 128 letters, digits or any of _.:/-")
        if name in tools_by_name:
            raise InputError(f"two tools have the name {name}")
        definition = {
            "name": name,
            "description": function.get("description") or "",
            "parameters": function.get("parameters") or {"type": "object", "properties": {}},
        }
        tools_by_name[name] = Tool(
            {"type": "function", "function": definition}, bool(function.get("strict"))
        )
    if len(tools_by_name) > MAX_TOOLS:
        raise InputError(f"tools has {len(tools_by_name)} entries, but the maximum is {MAX_TOOLS}")
    return tools_by_name


def resolve_tool_choice(choice: object, names: list[str]) -> tuple[list[str], bool]:
    """Return the `names` that the `tool_choice` value allows, and whether a call is required."""
    match choice:
        case "auto" | None:
            return names, False
        case "none":
            return [], False
        case "required" if names:
            return names, True
        case "required":
            raise InputError("tool_choice is 'required', but there are no tools")
        case {"allowed_tools": {"mode": "auto" | "required" as mode, "tools": list(tools)}}:
            if not all(isinstance(tool, dict) and "function" in tool for tool in tools):
                raise InputError("each of the allowed_tools must name a function")
            allowed = (
                resolve_tool_choice({"function": tool["function"]}, names)[0][0] for tool in tools
            )
            return resolve_tool_choice(mode, list(dict.fromkeys(allowed)))
        case {"function": {"name": name}}:
            if name not in names:
                raise InputError(f"tool_choice names {name!r}, which is not among the tools")
            return [name], True
    raise InputError("tool_choice must be 'auto', 'none', 'required', a function or allowed_tools")


def build_parameter_schema(tool: Tool) -> Schema:
    """Return the argument schema of `tool`. By default, it allows only the listed properties.

    Unless `tool` is strict, the constraints that cannot be enforced are removed.
    """
    function = tool.definition["function"]
    label, parameters = f"the schema of the tool {function['name']}", function["parameters"]
    if not isinstance(parameters, dict) or parameters.get("type", "object") != "object":
        raise InputError(f"{label} must be an object with the type 'object'")
    schema: Schema = {"type": "object"}
    if tool.is_strict:
        schema |= prepare_schema(parameters, label)
        require_enforceable(schema, label)
    else:
        schema |= relax_schema(parameters)
    properties = schema.get("properties")
    is_open = schema.keys() & {"allOf", "anyOf", "oneOf", "$ref", "minProperties"}
    if (
        properties is not None
        and not is_open
        and set(schema.get("required", [])) <= properties.keys()
    ):
        schema.setdefault("additionalProperties", False)
    return schema


def adapt_messages(
    messages: list[Message], tools: list[Any], tool_format: ToolCallFormat
) -> list[Message]:
    """Convert normalized `messages` for the template of `tool_format`. Mutates `messages`."""
    needs_short_ids = "[TOOL_CALLS]" in tool_format.openers
    for message in messages:
        for call in message.get("tool_calls", []):
            function = call.get("function")
            if not isinstance(function, dict) or not isinstance(function.get("name"), str):
                raise InputError("a tool call must have a function with a name")
            if not isinstance(function.get("arguments"), dict):
                function["arguments"] = {}  # It was truncated, and templates need an object.
            if needs_short_ids:
                call["id"] = _shorten_call_id(call.get("id"))
        if needs_short_ids and message["role"] == "tool":
            message["tool_call_id"] = _shorten_call_id(message.get("tool_call_id"))
        if tool_format is HARMONY and "reasoning_content" in message and not message["content"]:
            message["thinking"] = message["reasoning_content"]
    if not tool_format.template_renders_calls:
        messages = _inline_tool_messages(messages, tool_format)
    elif tool_format.one_call_per_message:
        messages = _split_parallel_calls(messages)
    if tools and not tool_format.template_lists_tools:
        # Some templates reject system messages, so this goes into the first message of any role.
        texts = _describe_tools(tools, tool_format) + "\n", messages[0]["content"]
        messages[0]["content"] = "\n".join(filter(None, texts))
    return messages


def _describe_tools(tools: list[Any], tool_format: ToolCallFormat) -> str:
    description = _GENERIC_TOOL_PROMPT.format(
        tools="\n".join(dump_json(tool["function"]) for tool in tools),
        example=_format_call("the function's name", {"a parameter": "its value"}, tool_format),
    )
    return description + ("" if tool_format.template_renders_calls else _INLINE_RESULT_PROMPT)


def _format_call(name: str, arguments: object, tool_format: ToolCallFormat) -> str:
    prefix, name_suffix, suffix = tool_format.call_text
    return prefix + name + name_suffix + dump_json(arguments) + suffix


def _shorten_call_id(id: object) -> str:
    """Mistral's templates reject ids that are not nine alphanumeric characters."""
    return hashlib.sha256(str(id).encode()).hexdigest()[:9]


def _split_parallel_calls(messages: list[Message]) -> list[Message]:
    """Split messages with several calls into one message for each, placed before its result."""
    result: list[Message] = []
    pending_calls: dict[str, list[Message]] = {}
    for message in messages:
        if message["role"] == "tool":
            result += [*pending_calls.pop(str(message.get("tool_call_id")), []), message]
            continue
        result += [call for calls in pending_calls.values() for call in calls]
        pending_calls = {}
        if len(message.get("tool_calls", [])) < 2:
            result.append(message)
            continue
        for call in message["tool_calls"]:
            base = {"role": message["role"], "content": ""} if pending_calls else message
            pending_calls.setdefault(str(call.get("id")), []).append(base | {"tool_calls": [call]})
    return result + [call for calls in pending_calls.values() for call in calls]


def _inline_tool_messages(messages: list[Message], tool_format: ToolCallFormat) -> list[Message]:
    """Render calls and results as message text, keeping the roles alternating."""
    turns: list[tuple[Message, list[str]]] = []
    after_result = False
    for message in messages:
        role, texts = message["role"], [message["content"]]
        for call in message.pop("tool_calls", []):
            function = call["function"]
            texts.append(_format_call(function["name"], function["arguments"], tool_format))
        if role == "tool":
            texts = [f"<tool_response>\n{texts[0]}\n</tool_response>"]
            message = {"role": "user"}
        if after_result and message["role"] == "user":
            turns[-1][1].extend(texts)
        else:
            turns.append((message, texts))
        after_result = role == "tool"
    return [turn | {"content": "\n".join(filter(None, texts))} for turn, texts in turns]
