"""The options of `generate` and `chat`, and the defaults that a model file supplies."""

from unittest import mock

import gguf
import pytest
from support import tiny_models
from support.scripted_model import TOOLS, create_user_messages, write_scripted_model
from typer.testing import CliRunner

import syclone
from syclone.cli import app

GREETING = "Hello there, world!"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    path = write_scripted_model(tmp_path_factory.mktemp("scripted_model") / "m.gguf")
    with syclone.load(path, "cpu", 160, batch_size=32, sequences=3) as model:
        yield model


def create_reply(model, trigger, **options):
    return model.chat(create_user_messages(trigger), temperature=0, **options)


def write_model_with_sampling_keys(path, **values):
    add_vocabulary = tiny_models.add_vocabulary

    def add_keys(writer, vocab_size):
        add_vocabulary(writer, vocab_size)
        for key, value in values.items():
            value_type = gguf.GGUFValueType.get_type(value)
            writer.add_key_value(f"general.sampling.{key}", value, value_type)

    with mock.patch.object(tiny_models, "add_vocabulary", add_keys):
        return tiny_models.write_llama(path)


@pytest.mark.parametrize(("stop", "content"), [("me", "Four."), ("\n\n", "Four."), (".", "Four")])
def test_stop_strings_do_not_apply_to_reasoning(model, stop, content):
    reply = create_reply(model, "!think", stop=stop)
    assert (reply.reasoning, reply.content, reply.finish_reason) == ("Let me see.", content, "stop")


@pytest.mark.parametrize("stop", ["Paris", "\n", "look.!"])
def test_stop_strings_do_not_apply_to_tool_calls(model, stop):
    tokens = list(create_reply(model, "!calls", tools=TOOLS, stop=stop, stream=True))
    first_call_index = next(index for index, token in enumerate(tokens) if token.tool_calls)
    assert "".join(token.text for token in tokens[: first_call_index + 1]) == "I will look."
    reply = create_reply(model, "!calls", tools=TOOLS, stop=stop)
    assert [call.arguments for call in reply.tool_calls] == ['{"city": "Paris"}', "{}"]
    assert reply.finish_reason == "tool_calls"


def test_stop_string_in_the_content_suppresses_later_tool_calls(model):
    reply = create_reply(model, "!calls", tools=TOOLS, stop=" look")
    assert (reply.content, reply.tool_calls, reply.finish_reason) == ("I will", (), "stop")


@pytest.mark.parametrize("penalty", ["frequency_penalty", "presence_penalty"])
def test_openai_penalties_do_not_count_prompt_tokens(model, penalty):
    messages = [*create_user_messages(GREETING), {"role": "assistant", "content": "a"}]
    messages += create_user_messages("!hello")
    reply = model.chat(messages, temperature=0, max_tokens=9, **{penalty: 100})
    assert (reply.content, reply.finish_reason) == (GREETING, "stop")


def test_stop_token_ids_end_the_completion(model):
    *_, stop_id = model.tokenize("re, wor")
    for ignore_eos in (False, True):
        reply = create_reply(model, "!hello", stop_token_ids=[stop_id], ignore_eos=ignore_eos)
        assert (reply.content, reply.finish_reason) == ("Hello the", "stop")


def test_min_tokens_defers_stop_tokens_and_stop_strings(model):
    assert create_reply(model, "!hello", min_tokens=4).content == GREETING
    reply = create_reply(model, "!hello", min_tokens=5, max_tokens=5)
    assert (reply.completion_tokens, reply.finish_reason) == (5, "length")
    assert create_reply(model, "!forever", min_tokens=2, stop="tick").content == "tick tock "


def test_min_tokens_applies_within_a_grammar(model):
    reply = create_reply(model, "!hello", regex=f"{GREETING}a?", min_tokens=9)
    assert (reply.content, reply.finish_reason) == (f"{GREETING}a", "stop")


def test_choices_are_submitted_lazily_and_match_separate_calls(model):
    def get_ids(generation):
        return [token.id for token in generation]

    options = {"regex": "[a-z]{9}", "temperature": 50, "top_k": 0, "top_p": 1, "min_p": 0}
    expected = [get_ids(model.generate(p, seed=s, **options)) for p in "ab" for s in (1, 2)]
    choices = model.generate_choices(["a", "b", [9999]], [1, 2], **options)
    assert [get_ids(next(choices)) for _ in expected] == expected
    assert expected[0] != expected[1]
    with pytest.raises(syclone.InputError, match="token id"):
        next(choices)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"min_tokens": 3, "max_tokens": 2}, "min_tokens must be from 0 to 2"),
        ({"stop_token_ids": [9999]}, "stop_token_ids"),
        ({"stop_token_ids": "1"}, "stop_token_ids"),
        ({"regex": "("}, "cannot be enforced"),
        ({"regex": ""}, "regex must be"),
        ({"regex": "a", "grammar": 'root ::= "a"'}, "cannot be combined"),
        ({"prompt_length": 1}, "unknown option"),
    ],
)
def test_invalid_options_are_rejected(model, options, cause):
    with pytest.raises(syclone.InputError, match=cause):
        model.generate("a", **options)


def test_sampling_keys_are_the_defaults_of_python_and_the_cli(tmp_path, caplog):
    values = {"temp": 0.0, "top_k": -1, "top_p": 7.0, "min_p": 0.25, "mirostat": 2}
    path = write_model_with_sampling_keys(tmp_path / "m.gguf", penalty_repeat=1.5, **values)
    with syclone.load(path, "cpu", 160, sequences=1) as model:
        assert model.default_sampling == syclone.Sampling(0, 0, min_p=0.25, repeat_penalty=1.5)
        default, explicit, overridden = (
            "".join(token.text for token in model.generate("a", 20, seed=1, **options))
            for options in ({}, {"temperature": 0, "repeat_penalty": 1.5}, {"temperature": 9})
        )
    assert default == explicit != overridden
    assert "top_p is ignored" in caplog.text and "mirostat is not supported" in caplog.text
    arguments = ["run", str(path), "a", "--raw", "-n", "20", "-c", "160", "--device", "cpu"]
    assert CliRunner().invoke(app, arguments).stdout.strip() == default.strip()


@pytest.mark.parametrize(("pooling_type", "name"), [(0, "none"), (4, "rank"), (9, "unknown")])
def test_unsupported_pooling_type_is_rejected_by_embed(tmp_path, pooling_type, name):
    path = tiny_models.write_llama(tmp_path / "m.gguf", metadata={"pooling_type": pooling_type})
    with (
        syclone.load(path, "cpu", 160, batch_size=32, sequences=3) as model,
        pytest.raises(syclone.InputError, match=rf"pooling_type {pooling_type} \({name}"),
    ):
        model.embed("a")
