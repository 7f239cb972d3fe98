"""One request must not stall the others: queue limits, stalled clients and shutdown."""

import socket
import sys
from contextlib import ExitStack, closing
from pathlib import Path

import pytest
from support.scripted_model import create_user_messages
from support.servers import CHAT_PATH, COMPLETIONS_PATH, EMBEDDINGS_PATH, ServerProcess, wait_until

pytestmark = pytest.mark.xdist_group("server")
OPTIONS = "--ctx-size", 1 << 17, "--parallel", 2, "--max-queue", 8
SHORT_BODY = {"prompt": "!hello", "max_tokens": 1, "temperature": 0}
ENDLESS_BODY = {"prompt": "!forever", "max_tokens": 99_999, "temperature": 0, "n": 128}
VERBOSE_BODY = {
    "messages": create_user_messages("!forever"),
    "n": 64,
    "temperature": 0,
    "stream": True,
    "logprobs": True,
    "top_logprobs": 20,
}


@pytest.fixture(scope="module")
def module_server(scripted_model_path):
    entry_point = [str(Path(__file__).with_name("short_timeouts.py"))]
    with ServerProcess(scripted_model_path, *OPTIONS, entry_point=entry_point) as server:
        yield server


@pytest.fixture
def server(module_server):
    yield module_server
    module_server.wait_until_idle()


def count_sequences(server):
    return server.get_metric("sequences_running"), server.get_metric("sequences_waiting")


def start_unread_stream(server):
    connection = server.send_request(CHAT_PATH, VERBOSE_BODY)
    connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    return connection


@pytest.mark.parametrize(
    ("path", "body"),
    [(COMPLETIONS_PATH, ENDLESS_BODY), (EMBEDDINGS_PATH, {"input": [[9] * 500] * 2048})],
    ids=["choices", "embeddings"],
)
def test_a_short_request_finishes_before_a_heavy_one(server, path, body):
    disconnect_count = server.get_metric("requests_total", status="499")
    with closing(server.send_request(path, body)):
        wait_until(lambda: count_sequences(server) == (2, 0))
        status, response = server.fetch_response(COMPLETIONS_PATH, SHORT_BODY)
        assert (status, response["choices"][0]["text"]) == (200, "Hello")
    wait_until(lambda: server.get_metric("requests_total", status="499") == disconnect_count + 1)


def test_heavy_requests_count_against_the_queue_limit(server):
    with ExitStack() as connections:
        for counts in (2, 0), (2, 2):
            connections.enter_context(closing(server.send_request(COMPLETIONS_PATH, ENDLESS_BODY)))
            wait_until(lambda counts=counts: count_sequences(server) == counts)
        assert server.fetch_response(COMPLETIONS_PATH, ENDLESS_BODY)[0] == 429
        assert server.fetch_response(COMPLETIONS_PATH, SHORT_BODY | {"n": 3})[0] == 429


def test_a_stream_that_is_not_read_is_disconnected(server):
    disconnect_count = server.get_metric("requests_total", status="499")
    with closing(start_unread_stream(server)):
        wait_until(lambda: server.get_metric("requests_total", status="499") > disconnect_count)
        server.wait_until_idle()
        assert server.fetch_response(COMPLETIONS_PATH, SHORT_BODY)[0] == 200


def test_a_long_prefill_sends_keep_alive_comments(server):
    body = {"prompt": [9] * 99_999, "stream": True}
    with closing(server.send_request(COMPLETIONS_PATH, body)) as connection:
        response = connection.getresponse()
        assert [response.readline() for _ in range(4)] == [b": keep-alive\n", b"\n"] * 2


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no SIGTERM")
def test_sigterm_stops_a_server_whose_client_does_not_read(scripted_model_path):
    with (
        ServerProcess(scripted_model_path, *OPTIONS) as server,
        closing(start_unread_stream(server)),
    ):
        wait_until(lambda: any(count_sequences(server)))
        server.process.terminate()
        assert server.process.wait(60) == 0
        assert "timeout" not in server.log
