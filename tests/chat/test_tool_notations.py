"""The grammar accepts, and the parser recovers, each valid call in a model's own notation."""

import functools
import json
import random

import jinja2
import pytest
from chat.tool_templates import (
    TEMPLATE_NAMES,
    build_calls_source,
    build_format,
    create_family_processor,
    parse_completion,
)
from support.grammar_checks import GEMMA_QUOTE, create_processor, is_accepted
from support.random_schemas import draw_schema
from support.scripted_model import create_user_messages

from syclone import InputError

PROPERTIES = {
    "path": {"type": "string", "maxLength": 5000},
    "offset": {"type": "integer"},
    "limit": {"type": "integer"},
    "all": {"type": "boolean"},
    "day": {"type": "string", "format": "date"},
    "link": {"type": "string", "format": "uri", "pattern": "^http", "maxLength": 255},
    "a": {"type": "object"},
    "blanks": {"type": "array", "items": {"type": "string", "maxLength": 0}},
}


def create_tools(parameters, strict=False):
    return [{"function": {"name": "f", "parameters": parameters, "strict": strict}}]


TOOLS = create_tools({"properties": PROPERTIES})


@pytest.fixture(scope="module")
def get_processor(tmp_path_factory):
    directory = tmp_path_factory.mktemp("vocabulary")
    return functools.cache(functools.partial(create_family_processor, directory))


@functools.cache
def compile_calls_template(name):
    environment = jinja2.Environment()
    environment.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    return environment.from_string(build_calls_source(name))


def render_call(name, arguments):
    call = {"id": "123456789", "function": {"name": "f", "arguments": arguments}}
    return compile_calls_template(name).render(m={"tool_calls": [call]})


def shuffle_keys(value, rng):
    if isinstance(value, dict):
        return {key: shuffle_keys(value[key], rng) for key in rng.sample(list(value), len(value))}
    return [shuffle_keys(item, rng) for item in value] if isinstance(value, list) else value


def assert_call_is_recovered(processor, tools, text, expected):
    output_format = build_format(processor, tools)
    assert is_accepted(processor, output_format, text), f"{tools} {text!r}"
    for chunk_size in (1, 9999):
        content, _, [(name, arguments)] = parse_completion(output_format, text, chunk_size)
        assert (content, name, json.loads(arguments)) == ("", "f", expected), f"{tools} {text!r}"


@pytest.mark.parametrize("name", TEMPLATE_NAMES)
def test_every_valid_value_is_accepted_in_any_order_and_parsed_back(get_processor, name):
    rng = random.Random(name)
    for _ in range(5):
        drawn = {key: draw_schema(rng) for key in ("p", "path", "two words")}
        properties = {key: schema for key, (schema, _) in drawn.items()}
        tools = create_tools({"properties": properties, "required": ["path"]})
        arguments = shuffle_keys({key: value for key, (_, value) in drawn.items()}, rng)
        assert_call_is_recovered(
            get_processor(name), tools, render_call(name, arguments), arguments
        )


@pytest.mark.parametrize("name", TEMPLATE_NAMES)
def test_constrained_strings_and_open_objects_keep_the_native_notation(get_processor, name):
    arguments = {
        "path": "a <'b'>",
        "limit": 2,
        "offset": 1,
        "link": "http://a.example/",
        "day": "2028-02-29",
        "all": True,
        "a": {"k": "v", "items": [None, False, "it's", "'\"\\\x07"]},
    }
    processor, text = get_processor(name), render_call(name, arguments)
    assert_call_is_recovered(processor, TOOLS, text, arguments)
    assert_call_is_recovered(processor, create_tools({"type": "object"}), text, arguments)
    output_format = build_format(processor, TOOLS)
    for old, new in (("02-29", "13-01"), ("limit", "offset"), ("limit", "unknown")):
        assert not is_accepted(processor, output_format, text.replace(old, new))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("xml", "<function=f>\n<parameter=limit>\n2\n</parameter>\n</function>"),
        ("xml", "<function=f><parameter=limit>\n2</parameter></function>\n</tool_call>"),
        ("hermes", '<tool_call>{"name":"f","arguments":{"limit":2}}</tool_call>'),
        ("hermes", '<tool_call>\n{\n  "name": "f",\n  "parameters": {"limit": 2}\n}'),
        ("llama", '{"type": "function", "name": "f", "parameters": {"limit": 2}}'),
        ("mistral-list", '[TOOL_CALLS] [{"name": "f", "arguments": {"limit": 2}}]'),
        ("mistral-id", '[TOOL_CALLS]f[ARGS]{"limit": 2}'),
        (
            "gemma4",
            f"<channel|><|tool_call>call:f{{{GEMMA_QUOTE}limit{GEMMA_QUOTE}: 2}}<tool_call|>",
        ),
        ("harmony", '<|channel|>commentary to=functions.f<|message|>{"limit":2}'),
        ("harmony", '<|channel|>commentary to=functions.f json<|message|>{"limit":2}'),
        ("harmony", ' to=functions.f<|channel|>analysis <|constrain|>json<|message|>{"limit":2}'),
    ],
)
def test_near_misses_are_parsed(get_processor, name, text):
    assert_call_is_recovered(get_processor(name), TOOLS, text, {"limit": 2})


def test_tagged_call_ends_the_reasoning(get_processor):
    processor, call = get_processor("xml"), render_call("xml", {"limit": 2})
    text = f"<think>\nUse <tool_call> tags.\n{call}\n</think>"
    assert_call_is_recovered(processor, TOOLS, text, {"limit": 2})
    assert parse_completion(build_format(processor, TOOLS), text)[1] == "Use <tool_call> tags."


@pytest.mark.parametrize("tools", [None, TOOLS])
def test_stray_channel_delimiter_is_dropped(get_processor, tools):
    output_format = build_format(get_processor("gemma4"), tools)
    assert parse_completion(output_format, "One <channel|>two.<channel|>") == ("One two.", "", [])


def test_only_a_strict_tool_is_refused_for_its_schema(get_processor):
    processor = get_processor("hermes")
    schema = {"properties": {"limit": {"type": "integer", "not": {"const": 1}}}}
    text = render_call("hermes", {"limit": 2})
    assert_call_is_recovered(processor, create_tools(schema), text, {"limit": 2})
    with pytest.raises(InputError, match="the tool f cannot be enforced"):
        build_format(processor, create_tools(schema, strict=True))


def test_tools_that_the_template_omits_are_described_in_its_own_format(tmp_path):
    processor = create_family_processor(tmp_path, "fenced", lists_tools=False)
    prompt = processor.build_prompt(create_user_messages("?"), TOOLS)
    text = processor.tokenizer.decode(prompt.token_ids).replace("\u2581", " ")
    assert '"offset"' in text and "<calls><call>function<sep>the function's name\n```json" in text
    assert_call_is_recovered(processor, TOOLS, render_call("fenced", {"all": True}), {"all": True})


def test_prompt_can_open_the_recipient_of_calls_and_content(tmp_path):
    body = (
        "{{ tools | tojson }}{% for m in messages %}{{ m.role }}: "
        "{{ '>>>all\n' + m.content if m.content }}{% for call in m.tool_calls %}"
        "{{ '>>>' + call.function.name + '\n' + call.function.arguments }}{% endfor %}</s>"
        "{% endfor %}{{ 'assistant: >>>' if add_generation_prompt }}"
    )
    processor = create_processor(tmp_path / "v.gguf", body=body)
    assert_call_is_recovered(processor, TOOLS, 'f\n{"limit": 2}', {"limit": 2})
    actual = parse_completion(build_format(processor, TOOLS), "all\nSo.>>>f\n{}")
    assert actual == ("So.", "", [["f", "{}"]])


@pytest.mark.parametrize(
    ("name", "prefill", "completion", "expected"),
    [
        ("hermes", "Monday,", " Tuesday </think>", (" Tuesday </think>", "")),
        ("hermes", "<think>Monday,", " Tuesday</think>Done.", ("Done.", " Tuesday")),
        ("harmony", "Monday,", " to=Tuesday", (" to=Tuesday", "")),
    ],
)
def test_continuation_starts_inside_the_message(get_processor, name, prefill, completion, expected):
    processor = get_processor(name)
    messages = [*create_user_messages("?"), {"role": "assistant", "content": prefill}]
    prompt = processor.build_prompt(messages, TOOLS)
    assert processor.tokenizer.decode(prompt.token_ids).endswith("Monday,")
    assert is_accepted(processor, prompt.output_format, completion)
    assert parse_completion(prompt.output_format, completion) == (*expected, [])
    new_turn = processor.build_prompt(messages, continue_final_message=False)
    assert new_turn.token_ids[-1] == processor.tokenizer.eos_id
