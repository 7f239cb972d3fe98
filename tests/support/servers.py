"""Real server processes, each on a free loopback port."""

import http.client
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import openai
from prometheus_client.parser import text_string_to_metric_families

CHAT_PATH = "/v1/chat/completions"
COMPLETIONS_PATH = "/v1/completions"
EMBEDDINGS_PATH = "/v1/embeddings"


def wait_until(condition, timeout=120):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"the condition is still false after {timeout} s"
        time.sleep(0.02)
    return result


class ServerProcess:
    """`syclone serve` with `arguments`. `entry_point` holds the arguments of the interpreter."""

    def __init__(self, *arguments, api_key=None, entry_point=("-m", "syclone"), environment=()):
        self._directory = tempfile.TemporaryDirectory()
        self._log_path, self.api_key = Path(self._directory.name, "log"), api_key
        options = ["--port", 0, "--device", "cpu", "--threads", 1]
        options += ["--api-key", api_key] if api_key else []
        command = [sys.executable, *entry_point, "serve", *map(str, [*options, *arguments])]
        with self._log_path.open("wb") as log:
            environment = os.environ | dict(environment)
            self.process = subprocess.Popen(command, stdout=log, stderr=log, env=environment)

    def __enter__(self):
        try:
            wait_until(lambda: "listening on" in self.log or self.process.poll() is not None, 300)
            assert self.process.poll() is None, self.log
        except BaseException:
            self.process.kill()
            raise
        self.url = self.log.partition("listening on ")[2].split()[0]
        self.port = int(self.url.rpartition(":")[2])
        self.client = openai.OpenAI(
            base_url=f"{self.url}/v1", api_key=self.api_key or "-", max_retries=0
        )
        return self

    def __exit__(self, *_):
        self.client.close()
        self.process.terminate()
        try:
            self.process.wait(60)
            assert "Traceback" not in self.log, self.log
        finally:
            self.process.kill()
            self._directory.cleanup()

    @property
    def log(self):
        return self._log_path.read_text(encoding="utf-8", errors="replace")

    def send_request(self, path, body=None, method=None, headers=()):
        """Send a request and return its connection, without waiting for the response."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)
        data = json.dumps(body) if isinstance(body, dict) else body
        authorization = {"Authorization": f"Bearer {self.api_key}"} if self.api_key else {}
        connection.request(
            method or ("GET" if body is None else "POST"), path, data, authorization | dict(headers)
        )
        return connection

    def fetch_response(self, *arguments, **options):
        """Return the status, and the body as parsed JSON or as text."""
        connection = self.send_request(*arguments, **options)
        response = connection.getresponse()
        text = response.read().decode()
        connection.close()
        is_json = response.getheader("content-type") == "application/json"
        return response.status, json.loads(text) if is_json else text

    def create_chat(self, messages, **options):
        return self.client.chat.completions.create(model="any", messages=messages, **options)

    def get_metric(self, name, **labels):
        families = text_string_to_metric_families(self.fetch_response("/metrics")[1])
        samples = (sample for family in families for sample in family.samples)
        return sum(s.value for s in samples if (s.name, s.labels) == (f"syclone_{name}", labels))

    def wait_until_idle(self):
        names = "sequences_running", "sequences_waiting", "cache_pages_used"
        wait_until(lambda: not any(map(self.get_metric, names)))
