"""API keys and origin checks, and the chat page in a real browser."""

import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest import mock

import pytest
from support.scripted_model import create_user_messages
from support.servers import CHAT_PATH, ServerProcess

from syclone import InputError
from syclone.server import launch
from syclone.server.auth import AccessPolicy

pytestmark = pytest.mark.xdist_group("server")
UNLOAD_PATH = "/inferences/llamacpp/unloadmodel"
HELLO_BODY = {"messages": create_user_messages("!hello")}
ALLOWED_ORIGIN = "https://friend.test"


@pytest.fixture(scope="module")
def protected_server(scripted_model_path):
    with ServerProcess(
        scripted_model_path, "--allow-origin", ALLOWED_ORIGIN, "--parallel", 2, api_key="sesame"
    ) as server:
        yield server


def get_chat_status(server, headers):
    return server.fetch_response(CHAT_PATH, HELLO_BODY, headers=headers)[0]


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "localhost.test"])
def test_non_loopback_address_requires_an_api_key(host):
    with mock.patch("socket.create_server") as listen, pytest.raises(InputError, match="--api-key"):
        launch.run_server(None, host, 0, AccessPolicy(), 1)
    listen.assert_not_called()


@pytest.mark.parametrize("options", [{"api_key": " "}, {"origins": ("friend.test",)}])
def test_invalid_api_key_or_origin_is_rejected(options):
    with pytest.raises(InputError):
        AccessPolicy(**options)


@pytest.mark.parametrize(
    "headers",
    [
        {"Host": "rebound.test"},
        {"Host": "127.0.0.1.rebound.test", "Origin": "http://127.0.0.1.rebound.test"},
        {"Origin": ALLOWED_ORIGIN},
        {"Origin": "null"},
        {"Origin": "http://127.0.0.1:1"},
        {"Referer": f"{ALLOWED_ORIGIN}/page"},
        {"Referer": "http://["},
        {"Sec-Fetch-Site": "cross-site"},
        {"Sec-Fetch-Site": "same-site"},
    ],
    ids=str,
)
def test_cross_origin_requests_are_forbidden(scripted_server, headers):
    for request in [
        (CHAT_PATH, HELLO_BODY),
        (UNLOAD_PATH,),
        ("/processmanager/destroy", None, "DELETE"),
    ]:
        assert scripted_server.fetch_response(*request, headers=headers)[0] == 403
    assert get_chat_status(scripted_server, {"Origin": scripted_server.url}) == 200


def test_api_key_and_allowed_origin(protected_server):
    for path, status in [
        ("/v1/models", 401),
        ("/metrics", 401),
        (UNLOAD_PATH, 401),
        ("/health", 200),
    ]:
        for key in ("", "Bearer sesam\xe9", "Basic sesame"):
            headers = {"Authorization": key}
            assert protected_server.fetch_response(path, headers=headers)[0] == status
    assert protected_server.create_chat(HELLO_BODY["messages"]).choices[0].finish_reason == "stop"
    assert get_chat_status(protected_server, {"Host": "proxy.test"}) == 200
    assert get_chat_status(protected_server, {"Origin": "https://other.test"}) == 403
    preflight = {"Access-Control-Request-Method": "POST", "Authorization": ""}
    for request in [
        {"body": HELLO_BODY, "headers": {}},
        {"method": "OPTIONS", "headers": preflight},
    ]:
        request["headers"]["Origin"] = ALLOWED_ORIGIN
        response = protected_server.send_request(CHAT_PATH, **request).getresponse()
        assert (response.status, response.getheader("access-control-allow-origin")) == (
            200,
            ALLOWED_ORIGIN,
        )


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    if not (executable := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("Chromium is not installed")
    offline_flags = [
        "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
        "--no-proxy-server",
    ]
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(
            executable_path=executable, args=[*offline_flags, "--disable-gpu"]
        )


@pytest.fixture
def page(browser):
    with browser.new_context() as context:
        context.set_default_timeout(120_000)
        yield context.new_page()


def submit_message(page, text):
    page.fill("#text", text)
    page.press("#text", "Enter")


def test_chat_page_streams_stops_and_renders_output_as_text(scripted_server, page):
    requested_urls, page_errors = [], []
    page.on("request", lambda request: requested_urls.append(request.url))
    page.on("pageerror", lambda error: page_errors.append(error))
    page.goto(scripted_server.url)
    page.wait_for_selector("#device:has-text('scripted on'):has-text('(cpu)')")
    submit_message(page, "!html")
    page.wait_for_selector("#send")
    assert page.inner_text(".content") == '<img src=x onerror="document.title=1"><b>bold</b>'
    assert (page.title(), page.locator("main img, main b").count()) == ("syclone", 0)
    submit_message(page, "!think")
    page.wait_for_selector("details:has-text('Let me see.') + .content:has-text('Four.')")
    page.wait_for_selector("#send")
    submit_message(page, "!forever")
    page.wait_for_selector("#speed:has-text('tokens/s')")
    page.wait_for_selector(".content:has-text('tick tock tick')")
    page.click("#stop")
    page.wait_for_selector("#speed:has-text('stopped')")
    scripted_server.wait_until_idle()
    assert not page_errors and all(url.startswith(scripted_server.url) for url in requested_urls)


def test_chat_page_prompts_for_the_api_key(protected_server, page):
    page.goto(protected_server.url)
    page.fill("#key", "sesame")
    page.press("#key", "Enter")
    submit_message(page, "!hello")
    page.wait_for_selector(".content:has-text('Hello there, world!')")
    assert page.is_hidden("#login") and page.is_hidden("#error")


def test_cross_origin_page_cannot_unload_the_model(scripted_server, page):
    class CrossOriginHandler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(302 if self.path == "/link" else 200)
            self.send_header("Location", scripted_server.url + UNLOAD_PATH)
            self.send_header("Content-Type", "text/html")
            self.end_headers()
            image_url = scripted_server.url + UNLOAD_PATH
            self.wfile.write(f'<img referrerpolicy="no-referrer" src="{image_url}">'.encode())

    with ThreadingHTTPServer(("127.0.0.1", 0), CrossOriginHandler) as site:
        threading.Thread(target=site.serve_forever, daemon=True).start()
        page.goto(f"http://127.0.0.1:{site.server_port}/")
        page.evaluate(
            "url => fetch(url, {mode: 'no-cors'}).then(() => 0)", scripted_server.url + UNLOAD_PATH
        )
        assert page.goto(f"http://127.0.0.1:{site.server_port}/link").status == 403
        site.shutdown()
    assert scripted_server.fetch_response(CHAT_PATH, HELLO_BODY)[0] == 200
