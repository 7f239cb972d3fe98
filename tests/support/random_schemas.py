"""Draws JSON schemas, each with a valid value, for seeded property tests."""

import random

_CONSTANTS = [None, True, 0, 1, -1.5, 2**53 + 1, 1234567890123456789, "", 'é"\n', [1], {"k": "v"}]
_INTEGERS = [0, 1, -1, 7, 99, 100, -250, 2**53 + 1, 2**63 - 1, -(2**63), 2**64 - 1]
_FLOATS = [0.0, 0.1, -0.25, 1.0, 3.141592653589793, -273.15, 0.001, 99.99, 123456.789]
_STRINGS = ["", "a", "two words", 'é "🦙"\\\n', "[1,"]


def draw_schema(rng: random.Random, depth: int = 2):
    """Return a schema and a value that it accepts, with its properties in schema order."""
    leaves = [_draw_number, _draw_number, _draw_string, _draw_enum, _draw_set]
    if not depth or rng.random() < 0.25:
        return rng.choice(leaves)(rng)
    return rng.choice([_draw_object, _draw_object, _draw_array, _draw_union, _draw_map])(
        rng, depth - 1
    )


def _sample_keywords(rng, **keywords):
    return {keyword: value for keyword, value in keywords.items() if rng.random() < 0.4}


def _draw_number(rng):
    type_name, numbers = rng.choice([("integer", _INTEGERS), ("number", _FLOATS)])
    low, value, high = sorted(rng.choices(numbers, k=3))
    bounds = _sample_keywords(rng, minimum=low, maximum=high)
    if low < value < high:
        bounds |= _sample_keywords(rng, exclusiveMinimum=low, exclusiveMaximum=high)
    if type_name == "integer" and abs(value) < 1000 and value % 5 == 0:
        bounds |= _sample_keywords(rng, multipleOf=5)
    return {"type": type_name, **bounds}, value


def _draw_string(rng):
    if rng.random() < 0.3:
        return {"type": "string", "pattern": r"^[a-c]{2}-\d$"}, "ab-1"
    value = rng.choice(_STRINGS)
    return {
        "type": "string",
        **_sample_keywords(rng, minLength=len(value), maxLength=len(value)),
    }, value


def _draw_enum(rng):
    values = rng.sample(_CONSTANTS, 3)
    return rng.choice([{"enum": values}, {"const": values[0]}]), values[0]


def _draw_set(rng):
    items, values = rng.choice([
        ({"type": "string"}, _STRINGS),
        ({"type": "integer"}, _INTEGERS),
        ({"enum": _STRINGS}, _STRINGS),
        ({"type": "integer", "minimum": 1, "maximum": 3}, [1, 2, 3]),
    ])  # fmt: skip
    value = rng.sample(values, rng.randrange(4))
    sizes = _sample_keywords(rng, minItems=len(value), maxItems=len(value))
    return {"type": "array", "items": items, "uniqueItems": True, **sizes}, value


def _draw_array(rng, depth):
    (items, item), (first_schema, first) = draw_schema(rng, depth), draw_schema(rng, depth)
    schema, value = {"type": "array", "items": items}, [item] * rng.randrange(3)
    if rng.random() < 0.3:
        schema["prefixItems"], value = [first_schema], [first, *value]
    return schema | _sample_keywords(rng, minItems=len(value), maxItems=len(value)), value


def _draw_object(rng, depth):
    drawn = {key: draw_schema(rng, depth) for key in rng.sample(["id", "ids", "b", "é"], 3)}
    value = {key: pair[1] for key, pair in drawn.items() if rng.random() < 0.7}
    schema = {
        "type": "object",
        "properties": {key: pair[0] for key, pair in drawn.items()},
        "required": [key for key in value if rng.random() < 0.5],
    }
    sizes = _sample_keywords(rng, minProperties=len(value), maxProperties=len(value) + 1)
    if rng.random() < 0.3:
        schema["additionalProperties"], value["extra"] = draw_schema(rng, 0)
    return schema | sizes, value


def _draw_map(rng, depth):
    values, value = draw_schema(rng, depth)
    keywords = rng.choice([
        {"additionalProperties": values},
        {"additionalProperties": values, "propertyNames": {"pattern": "^x"}},
        {"additionalProperties": {"type": "null"}, "patternProperties": {"^x|y$": values}},
    ])  # fmt: skip
    return {"type": "object", **keywords}, {"x1": value, "x2": value}


def _draw_union(rng, depth):
    options = [draw_schema(rng, depth) for _ in range(2)]
    if rng.random() < 0.5:
        return {"anyOf": [schema for schema, _ in options]}, rng.choice(options)[1]
    variants = [
        {"type": "object", "properties": {"tag": {"const": tag}, "value": schema}}
        for tag, (schema, _) in enumerate(options)
    ]
    return {"oneOf": variants}, {"tag": 1, "value": options[1][1]}
