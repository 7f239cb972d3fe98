"""`syclone chat`, and the structured-output options of the CLI."""

import json
import signal
import subprocess
import sys

import pytest
from support.scripted_model import write_scripted_model

pytestmark = pytest.mark.xdist_group("server")


@pytest.fixture(scope="module")
def cli_launcher(tmp_path_factory):
    path = write_scripted_model(tmp_path_factory.mktemp("scripted_model") / "m.gguf")

    def launch_cli(command, *arguments):
        options = map(str, [command, path, *arguments, "--device", "cpu", "--threads", 1])
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        return subprocess.Popen(
            [sys.executable, "-m", "syclone", *options], encoding="utf-8", **pipes
        )

    return launch_cli


def test_chat_keeps_history_until_it_is_cleared(cli_launcher):
    lines = "\ufeff!hello\r\na\\\n!think\n/clear\n!bytes\n/exit\n!hello\n"
    stdout, stderr = cli_launcher("chat").communicate(lines, 300)
    assert stdout.splitlines() == ["Hello there, world!", "Four.", "🦙中文"]
    counts = [int(line[1:].split()[0]) for line in stderr.splitlines() if line.startswith("[")]
    assert counts[1] > counts[0] == counts[2] == 8
    assert "Let me see." in stderr


@pytest.mark.skipif(sys.platform == "win32", reason="Windows cannot send Ctrl-C to one process")
def test_an_interrupt_stops_only_the_current_reply(cli_launcher):
    with cli_launcher("chat", "-c", 99_999) as process:
        print("!forever", file=process.stdin, flush=True)
        assert process.stdout.read(10) == "tick tock "
        process.send_signal(signal.SIGINT)
        assert any("stopped]" in line for line in process.stderr)
        stdout, _ = process.communicate("!hello\n", 300)
    assert stdout.endswith("Hello there, world!\n") and process.returncode == 0


def test_a_prompt_may_be_piped_in_utf_16(cli_launcher):
    with cli_launcher("run", "-", "--raw") as process:
        process.stdin.buffer.write("é\r\n!bytes\r\n".encode("utf-16"))
        assert process.communicate(timeout=300)[0] == "🦙中文\n"


def test_run_follows_a_schema_or_a_grammar_file(cli_launcher, tmp_path):
    def run_with_file(option, text):
        (tmp_path / "rules").write_text(text, "utf-8-sig", newline="\r\n")
        options = option, tmp_path / "rules", "--temperature", 0
        return cli_launcher("run", "!hello", *options).communicate(timeout=300)

    assert json.loads(run_with_file("--json-schema", '{\n"const": ["é"]}')[0]) == ["é"]
    assert run_with_file("--grammar", 'root ::= "Hello" x\nx ::= "?"\n')[0] == "Hello?\n"
    assert "rules: invalid JSON" in run_with_file("--json-schema", "{")[1]
