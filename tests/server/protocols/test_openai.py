"""OpenAI's routes, through the `openai` package."""

import json
import re

import jsonschema
import numpy as np
import openai
import pytest
from support.numpy_reference import compute_llama_logits, compute_log_softmax
from support.scripted_model import TOOLS, WEATHER_SCHEMA, create_user_messages
from support.servers import CHAT_PATH, COMPLETIONS_PATH, EMBEDDINGS_PATH, ServerProcess, wait_until

import syclone

pytestmark = [pytest.mark.xdist_group("server"), pytest.mark.filterwarnings("ignore:deprecated")]


def chat_with_stream_check(server, messages, **options):
    """Return the non-streaming response, after checking that the stream concatenates to it."""
    complete = server.create_chat(messages, **options)
    usage = {"include_usage": True}
    *chunks, last = server.create_chat(messages, stream=True, stream_options=usage, **options)
    choice, deltas = complete.choices[0], [chunk.choices[0].delta for chunk in chunks]
    assert (deltas[0].role, last.choices) == ("assistant", [])
    assert last.usage.total_tokens == complete.usage.total_tokens
    assert [c.choices[0].finish_reason for c in chunks] == [None] * (len(chunks) - 1) + [
        choice.finish_reason
    ]
    for part in ("content", "reasoning_content"):
        joined = "".join(getattr(delta, part, None) or "" for delta in deltas)
        assert joined == (getattr(choice.message, part, None) or "")
    calls = []
    for call in (call for delta in deltas for call in delta.tool_calls or []):
        calls += [[call.function.name, ""]] * bool(call.id)
        calls[call.index][1] += call.function.arguments
    assert calls == get_calls(complete)
    return complete


def get_calls(response):
    calls = response.choices[0].message.tool_calls or []
    return [[call.function.name, call.function.arguments] for call in calls]


def get_outcome(response):
    return response.choices[0].message.content, response.choices[0].finish_reason


def test_turn_ends_at_a_non_eos_stop_token_and_prompt_has_one_bos(scripted_server):
    response = chat_with_stream_check(scripted_server, create_user_messages("!hello"))
    assert get_outcome(response) == ("Hello there, world!", "stop")
    usage = response.usage
    assert (usage.prompt_tokens, usage.completion_tokens) == (2 + len("user:") + 1, 4)
    model_ids = [model.id for model in scripted_server.client.models.list()]
    assert model_ids == [response.model] == ["scripted"]
    assert scripted_server.client.models.retrieve("scripted").context_length == 1 << 17


def test_control_token_stays_text_in_a_message_but_not_in_a_raw_prompt(scripted_server):
    plain, with_control = (
        scripted_server.create_chat(create_user_messages(f"{text}!hello")).usage
        for text in ("", "<|im_end|>")
    )
    assert with_control.prompt_tokens == plain.prompt_tokens + len("<|im_end|>")
    raw = scripted_server.client.completions.create(
        model="", prompt="<s><|im_end|>!hello", echo=True
    )
    assert raw.usage.prompt_tokens == 3
    assert raw.choices[0].text == "<s><|im_end|>!helloHello there, world!"


def test_any_role_order_and_content_type_is_accepted(scripted_server):
    messages = [
        {"role": "developer", "content": "a"},
        {"role": "assistant", "content": None},
        {"role": "system", "content": [{"type": "text", "text": "b"}]},
        {"role": "user", "content": [{"type": "text", "text": "!hello"}]},
    ]
    assert get_outcome(scripted_server.create_chat(messages, temperature=None))[1] == "stop"


def test_overlong_prompt_is_rejected_with_both_lengths(tiny_server):
    for stream in (False, True):
        with pytest.raises(openai.BadRequestError, match=r"161 tokens.* 160") as caught:
            tiny_server.client.completions.create(model="", prompt=[5] * 161, stream=stream)
        assert caught.value.code == "context_length_exceeded"
    with pytest.raises(openai.BadRequestError, match=r"characters.* 160 tokens"):
        tiny_server.create_chat(create_user_messages("a" * 600_000))


@pytest.mark.parametrize(("limit", "text"), [(None, "🦙中文"), (6, "🦙\ufffd"), (0, "")])
def test_multibyte_characters_split_across_tokens(scripted_server, limit, text):
    response = chat_with_stream_check(
        scripted_server, create_user_messages("!bytes"), max_completion_tokens=limit
    )
    assert get_outcome(response) == (text, "stop" if limit is None else "length")


@pytest.mark.parametrize(
    ("stop", "limit", "expected"),
    [
        (", ", None, ("Hello there", "stop")),
        (["x", "o th"], None, ("Hell", "stop")),
        (["orld", "w"], None, ("Hello there, ", "stop")),
        ("ld!?", None, ("Hello there, world!", "stop")),
        ("there!", 2, ("Hello the", "length")),
        ("the", 2, ("Hello ", "stop")),
    ],
)
def test_stop_strings(scripted_server, stop, limit, expected):
    response = chat_with_stream_check(
        scripted_server, create_user_messages("!hello"), stop=stop, max_tokens=limit
    )
    assert get_outcome(response) == expected


def test_reasoning_is_separated_and_precedes_the_grammar(scripted_server):
    for extra in ({}, {"grammar": 'root ::= [A-Z] [a-z]+ "."'}):
        response = chat_with_stream_check(
            scripted_server, create_user_messages("!think"), extra_body=extra
        )
        message = response.choices[0].message
        assert (message.reasoning_content, message.content) == ("Let me see.", "Four.")


def test_content_then_two_calls_and_their_results(scripted_server):
    response = chat_with_stream_check(scripted_server, create_user_messages("!calls"), tools=TOOLS)
    assert get_outcome(response) == ("I will look.", "tool_calls")
    assert get_calls(response) == [["weather", '{"city": "Paris"}'], ["now", "{}"]]
    message = response.choices[0].message
    results = [
        {"role": "tool", "tool_call_id": c.id, "content": "!hello"} for c in message.tool_calls
    ]
    assert results[0] != results[1]
    follow_up = scripted_server.create_chat(
        [*create_user_messages("!calls"), message, *results], tools=TOOLS
    )
    assert get_outcome(follow_up) == ("Hello there, world!", "stop")


def test_truncated_call_and_tool_choice_none(scripted_server):
    response = chat_with_stream_check(
        scripted_server, create_user_messages("!calls"), tools=TOOLS, max_tokens=4
    )
    assert get_calls(response) == [["weather", '{"city": "Pa']]
    assert get_outcome(response)[1] == "length"
    response = chat_with_stream_check(
        scripted_server, create_user_messages("!calls"), tools=TOOLS, tool_choice="none"
    )
    assert (get_calls(response), get_outcome(response)[1]) == ([], "stop")


def test_template_without_tool_support_can_be_forced_to_call(tiny_model_path):
    with ServerProcess(tiny_model_path, "-b", 32, "--parallel", 2) as server:
        for seed in range(3):
            options = {"tool_choice": "required", "parallel_tool_calls": False, "seed": seed}
            response = chat_with_stream_check(
                server, create_user_messages("a"), tools=TOOLS[:1], **options
            )
            assert get_outcome(response) == (None, "tool_calls")
            jsonschema.validate(json.loads(get_calls(response)[0][1]), WEATHER_SCHEMA)
        named = {"type": "function", "function": {"name": "now"}}
        [(name, arguments)] = get_calls(
            server.create_chat(create_user_messages("a"), tools=TOOLS, tool_choice=named)
        )
        assert (name, json.loads(arguments)) == ("now", {})


def test_schemas_json_mode_and_grammars(tiny_server):
    closing_bias = {3 + ord(character): 8 for character in '":,}'}
    closed = WEATHER_SCHEMA | {"additionalProperties": False}
    format = {"type": "json_schema", "json_schema": {"name": "w", "schema": closed}}
    for choice in tiny_server.create_chat(
        create_user_messages("a"), response_format=format, n=4, logit_bias=closing_bias, seed=1
    ).choices:
        assert choice.finish_reason == "stop"
        jsonschema.validate(json.loads(choice.message.content), WEATHER_SCHEMA)
    response = tiny_server.create_chat(
        create_user_messages("a"),
        response_format={"type": "json_object"},
        logit_bias=closing_bias,
        seed=1,
    )
    assert isinstance(json.loads(get_outcome(response)[0]), dict)
    extra = {"grammar": 'root ::= ("yes" | "no") " é" [0-9]{3}'}
    response = tiny_server.client.completions.create(model="", prompt="a", extra_body=extra)
    assert re.fullmatch(r"(yes|no) é\d{3}", response.choices[0].text)


def test_seeds_choices_and_logit_bias(tiny_server):
    def generate_texts(**options):
        response = tiny_server.client.completions.create(
            model="", prompt=["a", "b"], n=2, **options
        )
        assert [choice.index for choice in response.choices] == [0, 1, 2, 3]
        assert response.usage.prompt_tokens == 2 * 5
        return [choice.text for choice in response.choices]

    assert generate_texts(seed=1) == generate_texts(seed=1) != generate_texts(seed=5)
    assert len(set(generate_texts(seed=1))) == 4
    assert generate_texts(logit_bias={3 + ord("z"): 100}) == ["z" * 16] * 4


def test_logprobs_match_the_reference(tiny_server, tiny_model_path, scripted_server):
    options = {"prompt": [1, 9, 7], "logprobs": 3, "max_tokens": 4, "logit_bias": {300: 100}}
    actual = tiny_server.client.completions.create(model="", **options).choices[0].logprobs
    logits = compute_llama_logits(tiny_model_path, [1, 9, 7, 300, 300, 300])
    expected = compute_log_softmax(logits[2:])
    assert (actual.tokens, actual.text_offset) == ([" w41"] * 4, [0, 4, 8, 12])
    np.testing.assert_allclose(actual.token_logprobs, expected[:, 300], atol=0.02)
    tops = [list(top.values())[:3] for top in actual.top_logprobs]
    np.testing.assert_allclose(tops, -np.sort(-expected)[:, :3], atol=0.02)

    options = {"logprobs": True, "top_logprobs": 2}
    messages = create_user_messages("!bytes")
    complete = scripted_server.create_chat(messages, **options).choices[0].logprobs.content
    chunks = scripted_server.create_chat(messages, stream=True, **options)
    parts = (chunk.choices[0].logprobs for chunk in chunks)
    for entries in (complete, [entry for part in parts if part for entry in part.content]):
        assert bytes(byte for entry in entries for byte in entry.bytes).decode() == "🦙中文"
        assert all(
            e.top_logprobs[0].logprob == e.logprob > e.top_logprobs[1].logprob for e in entries
        )


def test_embeddings_in_both_encodings(tiny_server, tiny_model_path):
    texts = ["a b", "w1 " * 15]
    with syclone.load(tiny_model_path, "cpu", 160, batch_size=32) as model:
        expected, count = [*map(model.embed, texts)], sum(len(model.tokenize(t)) for t in texts)
    for options in ({}, {"encoding_format": "float"}):
        response = tiny_server.client.embeddings.create(model="", input=texts, **options)
        np.testing.assert_allclose(
            [entry.embedding for entry in response.data], expected, atol=2e-3
        )
        assert response.usage.prompt_tokens == count


def test_earlier_turns_hit_the_prefix_cache(tiny_server):
    messages = create_user_messages("q" * 70)
    first = tiny_server.create_chat(messages, max_tokens=2)
    second = tiny_server.create_chat(
        [*messages, first.choices[0].message, *create_user_messages("r")], max_tokens=2
    )
    assert [r.usage.prompt_tokens_details.cached_tokens for r in (first, second)] == [0, 64]
    assert tiny_server.get_metric("cached_tokens_total") >= 64


def test_llama_cpp_and_vllm_conventions_are_accepted(scripted_server, tiny_server):
    def get_content(server, **fields):
        status, response = server.fetch_response(
            CHAT_PATH, {"messages": create_user_messages("!hello"), **fields}
        )
        assert status == 200, response
        return response["choices"][0]["message"]["content"]

    unlimited = dict.fromkeys(("max_tokens", "top_k", "repeat_last_n"), -1)
    assert get_content(scripted_server, **unlimited, repeat_penalty=1.01) == "Hello there, world!"
    assert get_content(scripted_server, max_tokens=1.0, n=1.0) == "Hello"
    assert get_content(scripted_server, n_predict=1) == "Hello"
    format = {"type": "json_schema", "schema": {"const": 7}}
    assert get_content(scripted_server, response_format=format, temperature=0) == "7"
    texts = {get_content(tiny_server, seed=-1, max_tokens=20, temperature=5) for _ in range(3)}
    assert len(texts) > 1


def build_nested_schema(depth):
    return {"type": "array", "items": build_nested_schema(depth - 1)} if depth else {}


def build_schema_body(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}


UNIQUE_ARRAY = {"type": "array", "uniqueItems": True}
UNENFORCEABLE_TOOL = {
    "function": {"name": "f", "strict": True, "parameters": {"properties": {"a": UNIQUE_ARRAY}}}
}


@pytest.mark.parametrize(
    ("path", "body", "status", "cause"),
    [
        (CHAT_PATH, {"messages": None}, 400, "messages"),
        (CHAT_PATH, {"messages": [{"role": "robot"}]}, 400, "role"),
        (CHAT_PATH, {"messages": create_user_messages([{"type": "image_url"}])}, 400, "image_url"),
        (CHAT_PATH, {"messages": create_user_messages("\ud800")}, 400, "surrogate"),
        (CHAT_PATH, {"messages": [{"role": "assistant", "tool_calls": [{}]}]}, 400, "function"),
        (CHAT_PATH, {"temperature": "hot"}, 400, "temperature"),
        (CHAT_PATH, {"n": 129}, 400, "n: "),
        (CHAT_PATH, {"stop": [1]}, 400, "text"),
        (CHAT_PATH, {"logit_bias": {"x": 1}}, 400, "token ids"),
        (CHAT_PATH, {"logit_bias": {"301": 1}}, 400, "0 to 300"),
        (CHAT_PATH, {"logprobs": True, "top_logprobs": 21}, 400, "0 to 20"),
        (CHAT_PATH, {"functions": [{}]}, 400, "use tools"),
        (CHAT_PATH, {"tool_choice": "required"}, 400, "no tools"),
        (CHAT_PATH, {"tools": TOOLS, "tool_choice": {"function": {"name": "x"}}}, 400, "not among"),
        (CHAT_PATH, {"tools": TOOLS * 2}, 400, "two tools"),
        (CHAT_PATH, {"tools": [UNENFORCEABLE_TOOL]}, 400, "tool f cannot be enforced.*uniqueItems"),
        (
            CHAT_PATH,
            build_schema_body(UNIQUE_ARRAY) | {"stream": True},
            400,
            "cannot be enforced.*uniqueItems",
        ),
        (
            CHAT_PATH,
            build_schema_body(UNIQUE_ARRAY | {"x-guidance": {"lenient": True}}),
            400,
            "uniqueItems",
        ),
        (
            CHAT_PATH,
            build_schema_body({"type": "integer", "minimum": 2, "maximum": 1}),
            400,
            "Unsatisf",
        ),
        (CHAT_PATH, build_schema_body(build_nested_schema(64)), 400, "64 levels"),
        (CHAT_PATH, build_schema_body(None), 400, "response_format"),
        (CHAT_PATH, {"grammar": "root ::= root", "max_tokens": 1}, 400, "cannot be enforced"),
        (
            CHAT_PATH,
            build_schema_body({"$ref": "#"}) | {"max_tokens": 1},
            400,
            "cannot be enforced",
        ),
        (CHAT_PATH, "{", 400, "not JSON"),
        pytest.param(CHAT_PATH, "[" * 99_999, 400, "nested", id="deep"),
        (CHAT_PATH, b"\xff", 400, "not JSON"),
        (COMPLETIONS_PATH, {"prompt": []}, 400, "prompt"),
        (COMPLETIONS_PATH, {"prompt": [[]]}, 400, "empty"),
        (COMPLETIONS_PATH, {"prompt": "a", "echo": True, "logprobs": 0}, 400, "echo"),
        (EMBEDDINGS_PATH, {"input": [[999]]}, 400, "token id"),
        (EMBEDDINGS_PATH, {"input": "a", "dimensions": 7}, 400, "must be 96"),
        ("/chat/completions", {}, 404, "under /v1"),
        (CHAT_PATH, {"repetition_penalty": -2}, 400, "repeat_penalty"),
        ("/v1/nothing", None, 404, "/v1/nothing"),
        ("/v1/models/other", None, 404, "other"),
        (CHAT_PATH, None, 405, "Method"),
    ],
)
def test_errors_use_the_openai_format(scripted_server, path, body, status, cause):
    actual_status, response = scripted_server.fetch_response(
        path, {"messages": create_user_messages("a")} | body if type(body) is dict else body
    )
    assert actual_status == status
    assert list(response["error"]) == ["message", "type", "param", "code"]
    assert re.search(cause, response["error"]["message"])


def test_body_can_have_a_byte_order_mark_but_is_limited_in_size(scripted_server):
    body = json.dumps({"messages": create_user_messages("!hello")}).encode("utf-8-sig")
    assert scripted_server.fetch_response(CHAT_PATH, body)[0] == 200
    headers = {"Content-Length": str(9 << 20)}
    assert scripted_server.fetch_response(CHAT_PATH, b"", headers=headers)[0] == 413
    assert scripted_server.fetch_response(CHAT_PATH, (b" " * (1 << 20) for _ in range(9)))[0] == 413


def test_disconnect_aborts_the_request_and_a_full_queue_returns_429(scripted_server):
    def start_request(prompt, stream, running, waiting):
        connection = scripted_server.send_request(
            COMPLETIONS_PATH, {"prompt": prompt, "max_tokens": 99_999, "stream": stream}
        )
        wait_for_counts(running, waiting)
        return connection

    def wait_for_counts(*counts):
        names = "sequences_running", "sequences_waiting"
        wait_until(lambda: tuple(map(scripted_server.get_metric, names)) == counts)

    disconnect_count = scripted_server.get_metric("requests_total", status="499")
    decoding = start_request("!forever", True, 1, 0)
    prefilling = start_request([9] * 99_999, False, 2, 0)
    queued = start_request("!forever", False, 2, 1)
    waiting_request = start_request("!hello", False, 2, 2)
    with pytest.raises(openai.RateLimitError) as caught:
        scripted_server.create_chat(create_user_messages("!hello"))
    assert caught.value.response.headers["retry-after"]
    queued.close()
    wait_for_counts(2, 1)
    prefilling.close()
    assert json.load(waiting_request.getresponse())["choices"][0]["text"] == "Hello there, world!"
    waiting_request.close()
    decoding.close()
    scripted_server.wait_until_idle()
    assert scripted_server.get_metric("requests_total", status="499") == disconnect_count + 3
