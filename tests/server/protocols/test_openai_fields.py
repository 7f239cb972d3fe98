"""Each request field that changes the result is honoured, or rejected by name."""

import re

import pytest
from support.scripted_model import create_user_messages
from support.servers import CHAT_PATH, COMPLETIONS_PATH, EMBEDDINGS_PATH

from syclone.server.protocols.openai.bodies import ChatCompletionBody

pytestmark = [pytest.mark.xdist_group("server"), pytest.mark.filterwarnings("ignore:deprecated")]

CHOICE = 'a.b|(c)/\\d "é"\n[x]{2}^$-# +*?'


def get_content(server, trigger="!hello", **fields):
    body = {"messages": create_user_messages(trigger), "temperature": 0, **fields}
    status, response = server.fetch_response(CHAT_PATH, body)
    assert status == 200, response
    return response["choices"][0]["message"]["content"]


@pytest.mark.parametrize(
    ("kind", "value", "expected"),
    [
        ("json", {"const": 7}, "7"),
        ("json", '{"const": 7}', "7"),
        ("choice", ["Bye", "Hello"], "Hello"),
        ("choice", [CHOICE], CHOICE),
        ("regex", r"^Hello/a{2}$", "Hello/aa"),
        ("grammar", 'root ::= "Hello" "?"', "Hello?"),
    ],
)
def test_vllm_constraints_are_enforced(scripted_server, kind, value, expected):
    assert get_content(scripted_server, **{f"guided_{kind}": value}) == expected
    assert get_content(scripted_server, structured_outputs={kind: value}) == expected


def test_min_tokens_and_stop_token_ids(scripted_server):
    assert get_content(scripted_server, "!forever", min_tokens=2, stop="tick") == "tick tock "
    stop_id = 5 + "🦙中".encode()[4]
    assert get_content(scripted_server, "!bytes", stop_token_ids=[stop_id]) == "🦙"


def test_neutral_values_and_unknown_fields_are_accepted(scripted_server):
    fields = {"typical_p": 1.0, "mirostat": 0, "mirostat_tau": 5, "bad_words": [], "user": "a"}
    fields |= {"modalities": ["text"], "skip_special_tokens": True, "prompt_logprobs": None}
    assert get_content(scripted_server, **fields) == "Hello there, world!"


def test_only_vllm_repetition_penalty_counts_the_whole_prompt(scripted_server):
    trigger = f"Hello{' ' * 70}!hello"
    assert get_content(scripted_server, trigger, repeat_penalty=1000, max_tokens=1) == "Hello"
    assert get_content(scripted_server, trigger, repetition_penalty=1000, max_tokens=1) != "Hello"


def test_explicit_sampling_disables_the_default_filters(tiny_server):
    options = {"temperature": 1000, "top_p": 1, "max_tokens": 1, "seed": 0, "logprobs": 0}
    response = tiny_server.client.completions.create(model="", prompt="a", n=100, **options)
    logprobs = {p for choice in response.choices for p in choice.logprobs.token_logprobs}
    assert len(logprobs) > 60


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"seed": 1, "presence_penalty": 1}, [None, None, None, None]),
        ({"temperature": 2}, [2, 0, 1, 0]),
        ({"top_k": 5}, [None, 5, 1, 0]),
    ],
)
def test_only_a_request_without_sampling_fields_gets_the_default_filters(fields, expected):
    options = ChatCompletionBody(messages=[], **fields).build_request().options
    assert [options.get(name) for name in ("temperature", "top_k", "top_p", "min_p")] == expected


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, None),
        ({"continue_final_message": True}, True),
        ({"continue_final_message": False}, False),
        ({"continue_final_message": True, "add_generation_prompt": False}, True),
        ({"add_generation_prompt": True}, False),
    ],
)
def test_continuation_fields(fields, expected):
    conversation = ChatCompletionBody(messages=[], **fields).build_request().input
    assert conversation.continue_final_message is expected


@pytest.mark.parametrize(
    ("path", "fields", "cause"),
    [
        (CHAT_PATH, {"typical_p": 0}, "typical_p is not supported"),
        (CHAT_PATH, {"web_search_options": {}}, "web_search_options is not supported"),
        (CHAT_PATH, {"skip_special_tokens": False}, "skip_special_tokens is not supported"),
        (CHAT_PATH, {"best_of": 2}, "best_of"),
        (CHAT_PATH, {"add_generation_prompt": False}, "exactly one of add_generation_prompt"),
        (CHAT_PATH, {"add_generation_prompt": True, "continue_final_message": True}, "exactly one"),
        (CHAT_PATH, {"guided_choice": []}, "guided_choice must be"),
        (CHAT_PATH, {"guided_json": "{"}, "guided_json is not valid JSON"),
        (CHAT_PATH, {"guided_regex": "a", "json_schema": {}}, "json_schema or guided_regex"),
        (CHAT_PATH, {"structured_outputs": {"type": "a"}}, "must have one of"),
        (CHAT_PATH, {"structured_outputs": {"structural_tag": "a"}}, r"outputs\.structural_tag"),
        (COMPLETIONS_PATH, {"prompt_logprobs": 0}, "prompt_logprobs is not supported"),
        (EMBEDDINGS_PATH, {"embd_normalize": -1}, "embd_normalize is not supported"),
    ],
)
def test_fields_are_rejected_by_name(scripted_server, path, fields, cause):
    body = {"messages": create_user_messages("a"), "prompt": "a", "input": "a", **fields}
    status, response = scripted_server.fetch_response(path, body)
    assert status == 400
    assert re.search(cause, response["error"]["message"])
