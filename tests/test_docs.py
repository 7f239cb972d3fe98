"""The manual's examples run, and its links resolve."""

import re
import runpy
import shlex
from contextlib import ExitStack
from pathlib import Path

import pytest
import typer
from support.lc0 import tiny_networks
from support.real_model import PROSE_PATH
from support.servers import ServerProcess
from support.tiny_models import write_llama
from typer.testing import CliRunner

from syclone.cli import app

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
DEFAULT_SERVER_URL = "http://127.0.0.1:3928"
# These commands need a GPU, wait for clients, or take minutes. Other tests run them.
PARSE_ONLY_PATTERN = re.compile(
    r"--device (cuda|hip|sycl|vulkan)|^syclone (serve|tune|bundle|compile)"
)


def find_code_blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)


def list_pages_with_code(language):
    return [pytest.param(page, id=page.stem) for page in PAGES if find_code_blocks(page, language)]


@pytest.fixture
def example_directory(tmp_path, monkeypatch):
    """The working directory, with the files that the examples use."""
    write_llama(tmp_path / "model.gguf", ("Q4_0",), layer_count=2)
    tiny_networks.write_net_file(tmp_path / "net.pb.gz", tiny_networks.build_tower_net())
    (tmp_path / "text.txt").write_bytes(PROSE_PATH.read_bytes()[:300])
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SYCLONE_DEVICE", "cpu")
    return tmp_path


@pytest.mark.parametrize("page", list_pages_with_code("sh"))
def test_shell_examples_run(page, example_directory):
    lines = [part for block in find_code_blocks(page, "sh") for part in re.split(r"\n| && ", block)]
    for line in lines:
        if echo_match := re.fullmatch(r"echo '(.*)' > (\S+)", line):
            Path(echo_match[2]).write_text(echo_match[1], "utf-8")
        elif line.startswith("syclone "):
            arguments = shlex.split(line, comments=True)[1:]
            if PARSE_ONLY_PATTERN.search(line):
                command = typer.main.get_command(app).commands[arguments[0]]
                command.make_context(arguments[0], arguments[1:])
            else:
                # A model with random weights may never generate EOS.
                limit_arguments = ["--max-tokens", "12"] * (arguments[0] == "run")
                result = CliRunner().invoke(app, [*arguments, *limit_arguments], input="")
                assert result.exit_code == 0, f"{line}: {result.exception} {result.stderr}"


@pytest.mark.parametrize("page", list_pages_with_code("python"))
def test_python_examples_run(page, example_directory):
    program = "\n".join(find_code_blocks(page, "python"))
    with ExitStack() as stack:
        if DEFAULT_SERVER_URL in program:
            server = stack.enter_context(
                ServerProcess(example_directory / "model.gguf", "--ctx-size", 64)
            )
            program = program.replace(DEFAULT_SERVER_URL, server.url)
        (example_directory / "example.py").write_text(program, "utf-8")
        runpy.run_path(str(example_directory / "example.py"))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_point_to_existing_pages_and_headings(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target_page = page.parent / path if path else page
        headings = re.findall(r"^#+ (.*)", target_page.read_text("utf-8"), re.M)
        anchors = [
            re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings
        ]
        assert not anchor or anchor in anchors, f"{path}#{anchor}"
