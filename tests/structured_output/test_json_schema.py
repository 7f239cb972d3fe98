"""Output under a JSON schema is valid, exact and finite; relaxed schemas are enforceable."""

import json
import random
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest
from support.grammar_checks import (
    FIRST_BYTE_ID,
    build_content_format,
    create_matcher,
    get_allowed_ids,
    is_accepted,
)
from support.random_schemas import draw_schema

from syclone import InputError
from syclone.chat.output_parser import OutputFormat
from syclone.structured_output.json_schema import prepare_schema, relax_schema
from syclone.structured_output.lark import create_json_spec

PREFERRED_IDS = {FIRST_BYTE_ID + byte for byte in b'"x'}


def generate_random_output(processor, output_format, rng):
    """Sample under the mask, preferring short strings. Return None if the output does not end."""
    matcher, tokenizer, output = create_matcher(processor, output_format), processor.tokenizer, b""
    for _ in range(400):
        ids = get_allowed_ids(matcher).tolist()
        candidates = rng.choices(ids, k=3)
        if len(ids) > 100:  # Short strings from a small alphabet make repeated items likely.
            candidates[1:] = sorted(PREFERRED_IDS.intersection(ids))
        if (token := rng.choice(candidates)) in tokenizer.stop_ids:
            return output
        output += tokenizer.get_piece(token, special=True)
        if matcher.accept_token(token):
            return output
    return None


def reverse_properties(value):
    if isinstance(value, dict):
        return {key: reverse_properties(item) for key, item in reversed(value.items())}
    return list(map(reverse_properties, value)) if isinstance(value, list) else value


@pytest.mark.parametrize("any_order", [False, True])
def test_random_schemas_accept_valid_values_and_generate_only_those(processor, any_order):
    rng, finished_count = random.Random(any_order), 0
    for _ in range(case_count := 60):
        schema, value = draw_schema(rng)
        validator = jsonschema.Draft202012Validator(schema)
        validator.validate(value)
        output_format = OutputFormat(
            content=create_json_spec(prepare_schema(schema, "s"), any_order)
        )
        value = reverse_properties(value) if any_order else value
        layout = rng.choice([{}, {"indent": 2}, {"separators": (",", ":")}])
        text = json.dumps(value, ensure_ascii=False, **layout)
        assert is_accepted(processor, output_format, text), (schema, text)
        jsonschema.validate(value, relax_schema(schema))
        for _ in range(3):
            if output := generate_random_output(processor, output_format, rng):
                validator.validate(json.loads(output))
                finished_count += 1
    assert finished_count > 2.5 * case_count


class Cat(pydantic.BaseModel):
    kind: Literal["cat"] = "cat"
    tags: set[str]


class Dog(pydantic.BaseModel):
    kind: Literal["dog"] = "dog"
    tags: set[int]


PET = pydantic.TypeAdapter(Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]).json_schema()
CITY = {"type": "object", "properties": {"name": {"type": "string"}, "size": {"type": "integer"}}}
ZOD_DURATION = (
    r"^P(?:(\d+W)|(?!.*W)(?=\d|T\d)(\d+Y)?(\d+M)?(\d+D)?(T(?=\d)(\d+H)?(\d+M)?(\d+([.,]\d+)?S)?)?)$"
)
ZOD_HOSTNAME = (
    r"^(?=.{1,253}\.?$)[a-zA-Z0-9](?:[a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
    r"(?:\.[a-zA-Z0-9](?:[-0-9a-zA-Z]{0,61}[0-9a-zA-Z])?)*\.?$"
)
RECORD = {"type": "object", "additionalProperties": {"type": "number"}}


@pytest.mark.parametrize(
    ("schema", "valid", "invalid"),
    [
        ({"enum": [1234567890123456789]}, "1234567890123456789", "1234567890123456768"),
        ({"const": 9007199254740993}, "9007199254740993", "9007199254740992"),
        ({"type": "integer", "maximum": 2**63 - 1}, str(2**63 - 1), str(2**63)),
        ({"type": "integer"}, str(2**64 - 1), "1" * 21),
        ({"type": "number"}, "-1.5e-07", "0." + "3" * 21),
        ({"type": "number"}, "1e+300", "1e400"),
        ({"type": "number", "exclusiveMaximum": 1}, "0.999", "0." + "9" * 20),
        ({"type": "number", "exclusiveMinimum": 0}, "1e-05", "0.0"),
        ({"type": "number", "multipleOf": 0.25}, "1.75", "1.75" + "0" * 30),
        ({"type": "string", "maxLength": 2}, r'"\u00e9\ud83e\udd99"', '"abc"'),
        ({"type": "string", "enum": ["a", "bb", 1], "pattern": "b"}, '"bb"', '"a"'),
        (CITY, '{"name": "Paris"}', '{"name": "Paris", "mayor": "M"}'),
        (CITY, '{\n\t"name" : "Paris"\n}', '{\n\n"name": "Paris"}'),
        (CITY | {"additionalProperties": True}, '{"size": 1, "x": [{}]}', r'{"\u0073ize": ""}'),
        ({"allOf": [CITY, {"properties": {"x": {}}}]}, '{"size": 1, "x": 2}', '{"y": 2}'),
        ({"allOf": [{"$ref": "#/$defs/a"}] * 2, "$defs": {"a": {"allOf": [CITY]}}}, "{}", "1"),
        ({"type": "array", "items": {"$ref": "#"}}, "[[], [[]]]", "[[1]]"),
        (PET, '{"kind": "cat", "tags": ["a", "ab", ""]}', '{"kind": "cat", "tags": ["a", "a"]}'),
        (PET, '{"kind": "dog", "tags": [1, 12, -1]}', '{"kind": "dog", "tags": [12, 1, 12]}'),
        (PET, '{"kind": "dog", "tags": []}', '{"tags": []}'),
        (
            {"prefixItems": [Cat.model_json_schema(), {"type": "array"}]},
            '[{"tags": ["a"]}, ["a", "a"]]',
            '[{"tags": ["a","a"]}, []]',
        ),
        (RECORD | {"propertyNames": {"type": "string", "minLength": 2}}, '{"ab": 1}', '{"a": 1}'),
        ({"format": "duration", "pattern": ZOD_DURATION}, '"P1DT2H"', '"P1DT"'),
        ({"format": "hostname", "pattern": ZOD_HOSTNAME}, '"a.example"', '"a..example"'),
        ({"type": "string", "format": "jwt"}, '"eyJh.eyJz.c2ln"', '"eyJh"'),
        ({"properties": {f"p{i}": {} for i in range(1000)}}, '{"p1": 1, "p999": 2}', '{"p": 1}'),
    ],
)
def test_schema_accepts_only_valid_text(processor, schema, valid, invalid):
    output_format = build_content_format(schema)
    assert is_accepted(processor, output_format, valid)
    assert not is_accepted(processor, output_format, invalid)


@pytest.mark.parametrize(
    ("schema", "value", "cause"),
    [
        ({"type": "array", "uniqueItems": True}, [{}], "uniqueItems"),
        ({"oneOf": [{"type": "integer"}, {"type": "number"}]}, 1.5, "oneOf"),
        ({"type": "string", "not": {"const": "a"}}, "b", "keyword not"),
        ({"type": "string", "pattern": "^(?!a)"}, "b", "look-ahead"),
        ({"type": "string", "format": "uri-reference"}, "../a", "uri-reference"),
        ({"enum": []}, "a", "Unsatisfiable"),
        ({"type": "integer", "minimum": 2, "maximum": 1}, 1, "Unsatisfiable"),
        ({"$ref": "#/properties/v"}, 1, "Unsatisfiable"),
        ({"type": "text"}, "a", "type is invalid"),
        ({"$ref": "other.json"}, 1, "other.json"),
        ({"minProperties": 2, "patternProperties": {"^[ab]$": {}}}, {"a": 1, "b": 1}, "minProp"),
        (CITY | {"if": {}, "then": {"required": ["x"]}}, {"x": 1}, "keyword if"),
        (CITY | {"patternProperties": {"(?!n)": {}}}, {"x": 1}, "look-ahead"),
        ({"allOf": [{"anyOf": [{}, {}]} for _ in range(30)]}, 1, "200,000 steps"),
    ],
)
def test_unenforceable_schema_is_rejected_unless_relaxed(processor, schema, value, cause):
    schema = {"type": "object", "properties": {"v": schema}, "required": ["v"]}
    with pytest.raises(InputError, match=cause):
        create_matcher(processor, build_content_format(schema))
    output_format = OutputFormat(content=create_json_spec(relax_schema(schema)))
    assert is_accepted(processor, output_format, json.dumps({"v": value}))
    assert not is_accepted(processor, output_format, "{}")


@pytest.mark.parametrize("schema", [None, [], {"type": object()}, {"properties": 1, "items": [3]}])
def test_malformed_schema_is_relaxed_to_accept_any_object(processor, schema):
    output_format = OutputFormat(content=create_json_spec(relax_schema(schema)))
    assert is_accepted(processor, output_format, '{"a": 1}')
