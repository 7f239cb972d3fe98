"""The tool-call and reasoning format of each model family: grammar, parser and history."""

import json
from dataclasses import replace
from types import MappingProxyType
from typing import NamedTuple
from unittest import mock

import jsonschema
import numpy as np
import pytest
from chat.tool_templates import build_format, create_family_processor, parse_completion
from support.grammar_checks import (
    GEMMA_QUOTE,
    create_matcher,
    create_processor,
    get_allowed_ids,
    is_accepted,
)
from support.scripted_model import TOOLS, create_user_messages

from syclone import InputError
from syclone.chat.output_parser import OutputFormat
from syclone.chat.processor import ChatProcessor
from syclone.structured_output.grammar import build_grammar_spec

CITY = 'a "b" \\ </tool_call> é\n'
ARGUMENTS = json.dumps({"city": CITY, "days": 2}, ensure_ascii=False)
CALLS = [("weather", {"city": CITY, "days": 2}), ("now", {})]
NOW_CALL = '{"name": "now", "arguments": {}}'
WEATHER_CALL = f'{{"name": "weather", "arguments": {ARGUMENTS}}}'
ANALYSIS = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"

# For each family, a completion with reasoning, content and calls.
FAMILIES = {
    "generic": (
        f"So.\n<tool_call>\n{WEATHER_CALL}\n</tool_call>\n<tool_call>\n{NOW_CALL}\n</tool_call>"
    ),
    "hermes": (
        f"<think>\nHm.\n</think>\n\nSo.\n<tool_call>\n{WEATHER_CALL}\n</tool_call>\n"
        f"<tool_call>\n{NOW_CALL}\n</tool_call>\n"
    ),
    "xml": (
        "<think>\nHm.\n</think>\n\nSo.\n\n<tool_call>\n<function=weather>\n"
        f"<parameter=city>\n{CITY}\n</parameter>\n<parameter=days>\n2\n</parameter>\n"
        "</function>\n</tool_call>\n<tool_call>\n<function=now>\n</function>\n</tool_call>"
    ),
    "llama": (f"So.<|python_tag|>{WEATHER_CALL}; {NOW_CALL}".replace("arguments", "parameters")),
    "mistral-list": (f"So.[TOOL_CALLS][{WEATHER_CALL}, {NOW_CALL}]"),
    "mistral": (
        f"[THINK]Hm.[/THINK]So.[TOOL_CALLS]weather[ARGS]{ARGUMENTS}[TOOL_CALLS]now[ARGS]{{}}"
    ),
    "gemma4": (
        "<|channel>thought\nHm.\n<channel|>So."
        f"<|tool_call>call:weather{{city:{GEMMA_QUOTE}{CITY}{GEMMA_QUOTE},days:2}}"
        "<tool_call|><|tool_call>call:now{}<tool_call|>"
    ),
    "harmony": (
        f"{ANALYSIS}<|channel|>commentary<|message|>So.<|end|><|start|>assistant"
        f"<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{ARGUMENTS}"
    ),
}
UNBOUNDED_TOOLS = json.loads(json.dumps(TOOLS).replace('"maxLength": 12', '"minLength": 1'))
POINT = {"type": "object", "properties": {"x": {"type": "integer", "minimum": 3}}}
SCHEMAS = [
    {"type": "object"},
    {"type": "object", "properties": {}},
    {
        "properties": {
            "b": {"type": "string", "minLength": 2, "maxLength": 4},
            "a": {"enum": ["x", 'y"\n']},
            "ab": {"anyOf": [{"type": "string"}, {"type": "null"}]},
            "c": {"type": ["boolean", "number", "string"]},
            "never": False,
        },
        "required": ["ab"],
    },
    {
        "properties": {
            "day": {"type": "string", "format": "date"},
            "code": {"type": "string", "pattern": "^[A-C]{2}$"},
            "list": {"type": "array", "items": {"$ref": "#/$defs/P"}, "minItems": 1, "maxItems": 3},
            "tree": {"$ref": "#/$defs/Tree"},
            "map": {"type": "object", "propertyNames": {"type": "string"}, "maxProperties": 1},
        },
        "required": ["code", "list", "tree"],
        "$defs": {
            "P": POINT,
            "Tree": {"type": "object", "properties": {"up": {"$ref": "#/$defs/Tree"}}},
        },
    },
    {"properties": {"two words": POINT, "same": {"$ref": "#"}}, "required": ["two words"]},
    {"anyOf": [POINT | {"required": ["x"]}, {"properties": {"y": {"const": 1}}}]},
]


class Family(NamedTuple):
    name: str
    processor: ChatProcessor
    completion: str


@pytest.fixture(scope="module", params=FAMILIES)
def family(request, tmp_path_factory):
    processor = create_family_processor(tmp_path_factory.mktemp("vocabulary"), request.param)
    return Family(request.param, processor, FAMILIES[request.param])


def sample_completion(processor: ChatProcessor, output_format: OutputFormat, rng):
    """Sample a text from the grammar. Closing tokens have more weight, to keep it short."""
    matcher, tokenizer, text = create_matcher(processor, output_format), processor.tokenizer, b""
    pieces = [tokenizer.get_piece(id, True) for id in range(len(tokenizer))]
    weights = np.array([30.0 if len(p) > 1 or p in b'"[]}' else 1.0 for p in pieces])
    for _ in range(5000):
        allowed_ids = get_allowed_ids(matcher)
        token = int(rng.choice(allowed_ids, p=weights[allowed_ids] / weights[allowed_ids].sum()))
        if token in tokenizer.stop_ids:
            return text.decode()
        text += pieces[token]
        if matcher.accept_token(token):
            return text.decode()
    pytest.fail(f"the completion did not terminate: {text[:500]}")


def test_native_completion_is_accepted_and_parsed_at_any_chunk_size(family: Family):
    output_format = build_format(family.processor, UNBOUNDED_TOOLS)
    assert is_accepted(family.processor, output_format, family.completion)
    for chunk_size in (1, 2, 5, 9999):
        content, reasoning, calls = parse_completion(output_format, family.completion, chunk_size)
        assert (content, reasoning) == ("So.", "Hm." * ("Hm." in family.completion))
        expected = CALLS[:1] if family.name == "harmony" else CALLS
        assert [(name, json.loads(arguments)) for name, arguments in calls] == expected


def test_truncated_call_never_parses_as_complete(family: Family):
    output_format = build_format(family.processor, UNBOUNDED_TOOLS)
    complete_calls = parse_completion(output_format, family.completion)[2]
    for length in range(len(family.completion)):
        calls = parse_completion(output_format, family.completion[:length], 7)[2]
        for (name, arguments), complete in zip(calls, complete_calls, strict=False):
            assert name == complete[0]
            if not complete[1].startswith(arguments):  # It ends in a partial string terminator.
                with pytest.raises(ValueError, match=r"Unterminated|Expecting"):
                    json.loads(arguments)


def test_tool_choice_and_schema_constrain_the_completion(family: Family):
    processor, completion = family.processor, family.completion
    is_harmony = family.name == "harmony"

    def is_allowed(text, tools=UNBOUNDED_TOOLS, **options):
        return is_accepted(processor, build_format(processor, tools, **options), text)

    prose = "<|channel|>final<|message|>" * is_harmony + "Just prose."
    assert is_allowed(prose) and not is_allowed(prose, tool_choice="required")
    assert not is_allowed(completion, TOOLS)
    assert not is_allowed(completion.replace("weather", "wether"))
    assert not is_allowed(completion.replace("2", "3"))
    assert is_allowed(completion, parallel_tool_calls=False) == is_harmony
    assert not is_allowed(completion.replace("now", "then")) or is_harmony
    assert build_format(processor, TOOLS, "none").build_grammar() is None
    for tools, mode in [(UNBOUNDED_TOOLS, "auto"), (UNBOUNDED_TOOLS[1:], "required")]:
        choice = {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": tools}}
        assert is_allowed(prose, tool_choice=choice) == (mode == "auto")
        assert is_allowed(completion, tool_choice=choice) == (mode == "auto")


@pytest.mark.parametrize("schema", SCHEMAS, ids=range(len(SCHEMAS)))
def test_sampled_calls_validate_against_their_schema(family: Family, schema, rng):
    tools = [*TOOLS, {"function": {"name": "no", "parameters": schema, "strict": True}}]
    output_format = build_format(family.processor, tools, {"function": {"name": "no"}})
    for _ in range(6):
        text = sample_completion(family.processor, output_format, rng)
        content, _, [(name, arguments)] = parse_completion(output_format, text, 3)
        assert (content, name) == ("", "no"), text
        checker = jsonschema.FormatChecker()
        jsonschema.validate(json.loads(arguments), schema, format_checker=checker)


def test_tools_with_a_schema_yield_either_calls_or_json(family: Family, rng):
    schema = {"type": "array", "items": {"const": {"name": "<tool_call>"}}, "maxItems": 1}
    output_format = replace(
        build_format(family.processor, TOOLS), content=build_grammar_spec(schema, None)
    )
    outcomes = set()
    for _ in range(40):
        text = sample_completion(family.processor, output_format, rng)
        content, _, calls = parse_completion(output_format, text, 4)
        outcomes.add(bool(calls))
        if calls:
            assert not content
        else:
            assert jsonschema.Draft7Validator(schema).is_valid(json.loads(content))
    assert outcomes == {False, True}


def test_llama_allows_undelimited_calls_and_json_content(tmp_path):
    processor = create_family_processor(tmp_path, "llama")
    output_format = build_format(processor, TOOLS)
    call, content = '{"name": "now", "parameters": {}}', '{"name": "Bob"}'
    assert parse_completion(output_format, call) == ("", "", [["now", "{}"]])
    assert not is_accepted(processor, output_format, '{"name": "now", "parameters": 5}')
    assert is_accepted(processor, output_format, content)
    assert parse_completion(output_format, content) == (content, "", [])


def test_prompt_can_open_or_close_the_reasoning_block(tmp_path):
    body = "<think>\n{% if enable_thinking is false %}</think>\n\n{% endif %}"
    processor = create_processor(tmp_path / "v.gguf", body=body)
    started = build_format(processor)
    assert parse_completion(started, "a <b\n</think>\n\nc </think>") == ("c </think>", "a <b", [])
    assert parse_completion(started, "cut </thi") == ("", "cut </thi", [])
    assert build_format(processor, variables={"enable_thinking": False}).create_parser() is None
    with pytest.raises(InputError, match="without"):
        build_format(processor, variables={"messages": []})


def test_harmony_is_parsed_without_a_grammar(tmp_path):
    output_format = build_format(create_family_processor(tmp_path, "harmony"))
    final = "<|channel|>final <|constrain|>json<|message|>{}"
    assert parse_completion(output_format, ANALYSIS * 2 + final) == ("{}", "Hm.Hm.", [])
    assert parse_completion(output_format, "no header") == ("no header", "", [])


def render_history(directory, family_name):
    """Return the messages that the family's template receives for a history with two calls."""
    processor = create_family_processor(directory, family_name)
    calls = [
        {"id": f"call_{name}", "function": {"name": name, "arguments": arguments}}
        for name, arguments in (("weather", '{"city": "X"}'), ("now", '{"cut'))
    ]
    results = [{"role": "tool", "tool_call_id": c["id"], "content": c["id"]} for c in calls]
    messages = [
        *create_user_messages("?"),
        {"role": "assistant", "tool_calls": calls},
        *results,
        *create_user_messages("More"),
    ]
    template = processor.template
    with mock.patch.object(template, "encode_messages", wraps=template.encode_messages) as encode:
        processor.build_prompt(messages, TOOLS)
    return encode.call_args.args[0]


def test_earlier_calls_are_adapted_to_the_template(tmp_path):
    first, calls, results = render_history(tmp_path, "generic")
    assert '{"name": "weather", "description"' in first["content"]
    assert first["content"].endswith("\n\n?")
    assert calls["content"].endswith(f"</tool_call>\n<tool_call>\n{NOW_CALL}\n</tool_call>")
    assert results["role"] == "user"
    assert results["content"].endswith("call_now\n</tool_response>\nMore")
    for name in ("llama", "harmony"):
        messages = render_history(tmp_path, name)[1:-1]
        roles = [(message["role"], len(message.get("tool_calls", []))) for message in messages]
        assert roles == [("assistant", 1), ("tool", 0)] * 2
    _, calls, *results, _ = render_history(tmp_path, "mistral")
    ids = [call["id"] for call in calls["tool_calls"]]
    assert ids == [result["tool_call_id"] for result in results]
    assert [len(id) for id in set(ids)] == [9, 9]


def test_messages_can_be_an_iterator_of_mappings(tmp_path):
    processor = create_processor(tmp_path / "v.gguf")
    actual = processor.build_prompt(map(MappingProxyType, create_user_messages("?")))
    assert actual.token_ids == processor.build_prompt(create_user_messages("?")).token_ids
