"""GBNF grammars and JSON schemas, checked through their token bitmasks."""

import itertools
import json
import multiprocessing
import os
import random
import time

import pytest
from support.grammar_checks import (
    FIRST_BYTE_ID,
    build_content_format,
    create_matcher,
    get_allowed_ids,
    is_accepted,
)

from syclone import InputError
from syclone.chat.processor import ChatProcessor
from syclone.structured_output.gbnf import translate_to_lark
from syclone.structured_output.grammar import GrammarCompiler, build_grammar_spec

ASSIGNMENTS = r"""
root ::= (value "=" blank value "\n")+
value ::= atom | "(" value ")" blank
atom ::= [a-z0-9]+ blank
blank ::= [ \n]*
"""


@pytest.mark.parametrize(
    ("source", "valid", "invalid"),
    [
        (r'root ::= "\u00e9\x41\U0001F999\[" [\]a-c-] [^\n/] .', "éA🦙[-x\n", "éA🦙[d/\n"),
        ('\ufeff# a "note\r\nroot ::= a a{2,} # b\r\na ::= | "x"\r\n', "xxxx", "y"),
        ('root ::= start "abc"\nstart ::= [a-z]+', "xabcabc", "abc"),
        ('root ::= ("(" root\n ")" | ) "."?', "(().)", "(()"),
        (ASSIGNMENTS, "x=1\n", "x=1"),
        (ASSIGNMENTS, "x = (y) \nz=2\n\n", "x=(1\n"),
        ('root ::= "a" "bd" | "abc" | "(" root ")"', "(abd)", "(ab)"),
        ('root ::= word "é" | "(" root ")"\nword ::= [à-è]+', "(àé)", "(é)"),
    ],
)
def test_gbnf_accepts_only_its_language(processor, source, valid, invalid):
    output_format = build_content_format(grammar=source)
    assert is_accepted(processor, output_format, valid)
    assert not is_accepted(processor, output_format, invalid)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("secret = 1", "line 1, column 1"),
        ('root ::= "a"\n  secret', "line 2, column 3 .* undefined rule"),
        ('secret ::= "a"', "no rule named root"),
        ('root ::= ("secret"', "not closed"),
        ("root ::= [z-a]", "reversed"),
        ("root ::= *", "nothing to repeat"),
        ("root ::= " + "(" * 999, "nested too deeply"),
    ],
)
def test_gbnf_errors_give_the_position_without_quoting_the_source(source, cause):
    with pytest.raises(InputError, match=cause) as caught:
        build_grammar_spec(None, source)
    assert "secret" not in str(caught.value)


def draw_gbnf_rules(rng):
    """Return rules as lists of sequences. Only `root` is recursive, and never on the left."""
    literals = ["a", "b", "ab", "ba", "aab", ""]
    word = [[rng.choice(literals), "word"], [rng.choice(literals)]]
    suffix = rng.choices([*literals, "word", "word"], k=2)
    root = [
        [rng.choice(literals[:-1]), "root", suffix[0]],
        ["word", suffix[1]],
        rng.sample(literals, 2),
    ]
    return {"root": root, "word": word}


def derive_texts(rules, max_length):
    texts = {name: set() for name in rules}
    for _ in range(max_length + 3):
        for name, sequences in rules.items():
            for sequence in sequences:
                parts = itertools.product(*(texts.get(symbol, [symbol]) for symbol in sequence))
                texts[name] |= {text for text in map("".join, parts) if len(text) <= max_length}
    return texts["root"]


def test_random_gbnf_grammars_keep_their_language(processor):
    rng, texts = (
        random.Random(0),
        ["".join(t) for n in range(6) for t in itertools.product("ab", repeat=n)],
    )
    for _ in range(40):
        rules = draw_gbnf_rules(rng)
        (repeated, _), (last,) = rules["word"]
        sequences = (" ".join(s if s in rules else f'"{s}"' for s in seq) for seq in rules["root"])
        source = f'root ::= {" | ".join(sequences)}\nword ::= "{repeated}"* "{last}"'
        output_format = build_content_format(grammar=source)
        accepted = {text for text in texts if is_accepted(processor, output_format, text)}
        assert accepted == derive_texts(rules, 5), source


def test_rule_without_a_lexer_conflict_stays_one_terminal():
    lark = translate_to_lark('root ::= text | "[" root "]"\ntext ::= "<" [^>]* ">"')
    assert "r0: T1 |" in lark


def test_slow_masks_end_the_completion(processor, monkeypatch):
    matcher = create_matcher(processor, build_content_format(grammar="root ::= root root | [a-z]"))
    monkeypatch.setattr(time, "thread_time", itertools.count(step=0.004).__next__)
    for _ in range(500):
        matcher.compute_mask()
    monkeypatch.setattr(time, "thread_time", itertools.count(step=0.3).__next__)
    matcher.compute_mask()
    with pytest.raises(InputError, match="rewrite ambiguous rules"):
        matcher.compute_mask()


def test_grammar_is_compiled_once_for_independent_matchers(processor, monkeypatch):
    output_format = build_content_format(grammar='root ::= "once"')
    create_matcher(processor, output_format).accept_token(FIRST_BYTE_ID + ord("o"))
    monkeypatch.delattr("llguidance.LLMatcher")
    matcher = create_matcher(processor, output_format)
    assert get_allowed_ids(matcher).tolist() == [FIRST_BYTE_ID + ord("o")]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="requires fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_schema_compiles_in_a_forked_child(processor):
    def check_constant(value):
        assert is_accepted(processor, build_content_format({"const": value}), str(value))

    check_constant(101)
    child = multiprocessing.get_context("fork").Process(target=check_constant, args=[102])
    child.start()
    child.join(60)
    child.kill()
    assert child.exitcode == 0


def test_long_chains_compile_up_to_the_limit_and_are_rejected_beyond(processor):
    def build_rule_chain(count):
        links = "".join(f'r{i} ::= "a" r{i + 1}\n' for i in range(count))
        return build_content_format(grammar=f'root ::= r0\n{links}r{count} ::= "b"')

    def build_reference_chain(count):
        links = {f"d{i}": {"$ref": f"#/$defs/d{i + 1}"} for i in range(count)}
        leaf = {"type": "object", "properties": {"x": {"type": "integer", "minimum": 3}}}
        return build_content_format({"$ref": "#/$defs/d0", "$defs": links | {f"d{count}": leaf}})

    for build_chain, first_character in ((build_rule_chain, "a"), (build_reference_chain, "{")):
        matcher = create_matcher(processor, build_chain(4990))
        assert get_allowed_ids(matcher).tolist() == [FIRST_BYTE_ID + ord(first_character)]
        with pytest.raises(InputError, match=r"(5|10),000"):
            build_chain(5001)


@pytest.mark.parametrize(("vocab_size", "word_count"), [(319, 10), (320, 10), (321, 11)])
def test_bitmask_covers_a_padded_vocabulary_exactly(
    processor: ChatProcessor, vocab_size, word_count
):
    tokenizer = processor.tokenizer
    grammar = build_content_format(grammar="root ::= .*").build_grammar()
    matcher = GrammarCompiler(tokenizer, vocab_size, ()).create_matcher(grammar)
    assert len(matcher.compute_mask()) == word_count
    assert get_allowed_ids(matcher).max() == len(tokenizer) - 1


UUID = "123e4567-e89b-%s2d3-a456-426614174000"
ZOD_EMAIL = (
    r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[a-z]{2,}$"
)
INTEGER_MAP = {"type": "object", "additionalProperties": {"type": "integer"}}


@pytest.mark.parametrize(
    ("schema", "valid", "invalid"),
    [
        ({"format": "uuid4"}, UUID % 4, UUID % 1),
        ({"format": "uuid4", "pattern": "^[0-9a-f]"}, UUID % 4, UUID % 1),
        ({"format": "uuid4"}, UUID % 4, UUID % 4 + "0"),
        ({"format": "url"}, "https://example.com/a", "a b"),
        ({"format": "base64"}, "YQ==", "YQ="),
        ({"type": "string", "format": "file-path"}, "C:/a b", 1),
        ({"format": "e164", "pattern": r"^\+[1-9]\d+$"}, "+431", "431"),
        ({"format": "email", "pattern": ZOD_EMAIL}, "a.b@example.com", "a..b@example.com"),
        ({"pattern": r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"}, "-.5", "-."),
        ({"anyOf": [{"not": {}}, {"type": "string"}]}, "a", 1),
        ({"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}, -(2**62), 2**63),
        ({"type": "number", "minimum": 0, "maximum": 3.4e38}, 1.5, -1),
        (INTEGER_MAP | {"propertyNames": {"enum": ["a"]}}, {"a": 1}, {"b": 1}),
        (
            INTEGER_MAP | {"propertyNames": {"$ref": "#/$defs/K"}, "$defs": {"K": {"enum": ["a"]}}},
            {"a": 1},
            {"a": "1"},
        ),
        ({"$schema": "http://json-schema.org/schema#", "const": None}, None, 1),
        ({"type": "object", "properties": None, "required": None}, {}, 1),
        ({"name": "n", "strict": True, "schema": {"const": 1}}, 1, 2),
        ({"type": "json_schema", "json_schema": {"schema": {"const": 1}}}, 1, 2),
    ],
)
def test_generated_schemas_are_enforced(processor, schema, valid, invalid):
    output_format = build_content_format(schema)
    assert is_accepted(processor, output_format, json.dumps(valid))
    assert not is_accepted(processor, output_format, json.dumps(invalid))


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"city": {"type": "string"}}, "no keyword"),
        ({"type": "string", "format": "e164"}, "e164"),
        ({"type": "string", "pattern": "(?=a)b"}, "look-ahead"),
    ],
)
def test_unenforceable_schema_is_rejected(processor, schema, cause):
    with pytest.raises(InputError, match=cause):
        create_matcher(processor, build_content_format(schema))
