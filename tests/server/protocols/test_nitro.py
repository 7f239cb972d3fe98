"""Nitro's routes over plain HTTP, and server startup, failure and shutdown."""

import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from support.scripted_model import create_user_messages
from support.servers import CHAT_PATH, COMPLETIONS_PATH, ServerProcess, wait_until

pytestmark = pytest.mark.xdist_group("server")
LOAD_PATH, UNLOAD_PATH, STATUS_PATH, NITRO_CHAT_PATH, NITRO_EMBEDDING_PATH = (
    f"/inferences/llamacpp/{name}"
    for name in ("loadmodel", "unloadmodel", "modelstatus", "chat_completion", "embedding")
)
ENDLESS_BODY = {"prompt": "!forever", "max_tokens": 99_999, "stream": True}
FAILING_DEVICE_SCRIPT = str(Path(__file__).parent.parent / "failing_device.py")


@pytest.fixture(scope="module")
def empty_server():
    with ServerProcess("-b", 32) as server:
        yield server


@pytest.fixture
def model_loader(empty_server, scripted_model_path):
    def load_model(**fields):
        return empty_server.fetch_response(
            LOAD_PATH, {"llama_model_path": str(scripted_model_path), "n_parallel": 2} | fields
        )

    yield load_model
    empty_server.fetch_response(UNLOAD_PATH)


def get_chat_result(server, messages, **fields):
    status, response = server.fetch_response(
        NITRO_CHAT_PATH, {"messages": messages, "model": "ignored"} | fields
    )
    assert status == 200, response
    return response["choices"][0]["message"]["content"], response["usage"]["prompt_tokens"]


def read_last_event(stream):
    text = stream.read().decode()
    return json.loads(text.removesuffix("\n\n").rpartition("data: ")[2])


def test_load_use_and_unload(empty_server, model_loader):
    for _ in range(2):
        for request in [
            (NITRO_CHAT_PATH, {"messages": create_user_messages("a")}),
            (NITRO_EMBEDDING_PATH, {"input": "a"}),
            (UNLOAD_PATH,),
            (STATUS_PATH,),
        ]:
            status, response = empty_server.fetch_response(*request)
            assert (status, response["message"]) == (409, "no model is loaded")
        assert empty_server.fetch_response("/healthz")[0] == 200
        assert empty_server.fetch_response("/v1/models")[1]["data"] == []
        fields = {"ctx_len": 99_999, "ngl": 100, "cpu_threads": 1, "embedding": True, "mlock": 1}
        assert model_loader(**fields) == (200, {"message": "Model loaded successfully"})
        assert model_loader()[0] == 409
        state = empty_server.fetch_response(STATUS_PATH)[1]
        data = json.loads(state["model_data"])
        assert state["model_loaded"] is True
        assert (data["context_length"], data["n_parallel"]) == (99_999, 2)
        assert (
            get_chat_result(empty_server, create_user_messages("!hello"))[0]
            == "Hello there, world!"
        )
        _, response = empty_server.fetch_response(NITRO_EMBEDDING_PATH, {"input": "a"})
        assert len(response["data"][0]["embedding"]) == 96
        running = empty_server.send_request(COMPLETIONS_PATH, ENDLESS_BODY).getresponse()
        status, response = empty_server.fetch_response(UNLOAD_PATH)
        assert (status, response) == (200, {"message": "Model unloaded successfully"})
        assert read_last_event(running)["error"]["message"] == "the model was unloaded"


def test_role_prefixes_replace_the_template_and_the_user_prefix_is_a_stop_string(
    empty_server, model_loader
):
    model_loader(
        pre_prompt="P", system_prompt="<|im_start|>", user_prompt="\twor\n", ai_prompt="!hello"
    )
    messages = [{"role": "system", "content": "<|im_end|>"}, *create_user_messages("ab")]
    expected_length = len("_P_<|im_end|>\twor\nab_")
    assert get_chat_result(empty_server, messages) == ("Hello there, ", expected_length)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_grammar_file_applies_unless_the_request_has_its_own_constraint(
    empty_server, model_loader, tmp_path, encoding
):
    path = tmp_path / "g.gbnf"
    path.write_text('# Two lines\nroot ::= "é" b\nb ::= "!"\n', encoding, newline="\r\n")
    model_loader(grammar_file=str(path))
    assert get_chat_result(empty_server, create_user_messages("!hello"), temperature=0)[0] == "é!"
    options = {"temperature": 0, "json_schema": {"const": 7}}
    assert get_chat_result(empty_server, create_user_messages("!hello"), **options)[0] == "7"


def test_failed_load_does_not_disclose_file_contents(empty_server, model_loader, tmp_path):
    (secret := tmp_path / "private").write_text("hush hush hush")
    for fields, cause in [
        ({"llama_model_path": str(secret)}, "not a GGUF file"),
        ({"llama_model_path": str(tmp_path)}, "no such file"),
        ({"llama_model_path": "a\0b"}, "no such file"),
        ({"grammar_file": str(secret)}, "line 1, column 1"),
        ({"ctx_len": -5}, "ctx_size"),
        ({"ngl": "all"}, "ngl"),
    ]:
        status, response = model_loader(**fields)
        assert status == 400 and cause in response["message"] and "hush" not in str(response)
    assert model_loader()[0] == 200


@pytest.mark.parametrize("trigger", ["destroy", "signal"])
def test_shutdown_ends_streams_with_an_error_and_exits_cleanly(scripted_model_path, trigger):
    if trigger == "signal" and sys.platform == "win32":
        pytest.skip("Windows cannot send one process a signal")
    with ServerProcess(scripted_model_path, "-c", 99_999, "--parallel", 2) as server:
        running = server.send_request(COMPLETIONS_PATH, ENDLESS_BODY).getresponse()
        if trigger == "destroy":
            assert server.fetch_response("/processmanager/destroy", method="DELETE")[0] == 200
        else:
            server.process.send_signal(signal.SIGTERM)
        assert read_last_event(running)["error"]["message"] == "the server is shutting down"
        assert server.process.wait(60) == 0


def test_device_failure_aborts_requests_and_fails_the_health_check(scripted_model_path):
    with ServerProcess(
        scripted_model_path, "--parallel", 2, entry_point=[FAILING_DEVICE_SCRIPT]
    ) as server:
        assert server.fetch_response("/health") == (200, {"status": "ok"})
        running = server.send_request(COMPLETIONS_PATH, ENDLESS_BODY).getresponse()
        assert "injected device failure" in read_last_event(running)["error"]["message"]
        for request in [("/health",), (CHAT_PATH, {"messages": create_user_messages("!hello")})]:
            status, response = server.fetch_response(*request)
            assert status == 503 and "injected device failure" in response["message"]
        assert server.fetch_response(UNLOAD_PATH)[0] == 200
        wait_until(lambda: server.fetch_response("/health")[0] == 200)


def test_port_in_use_is_reported(empty_server):
    command = [sys.executable, "-m", "syclone", "serve", "--port", str(empty_server.port)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert result.returncode == 1
    assert result.stderr.startswith(f"error: cannot listen on 127.0.0.1, port {empty_server.port}")
