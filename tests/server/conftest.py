import pytest
from support.scripted_model import write_scripted_model
from support.servers import ServerProcess
from support.tiny_models import write_llama


@pytest.fixture(scope="session")
def scripted_model_path(tmp_path_factory):
    directory = tmp_path_factory.mktemp("scripted") / "Абв 田中 (x86)"
    directory.mkdir()
    return write_scripted_model(directory / "scripted.gguf")


@pytest.fixture(scope="session")
def tiny_model_path(tmp_path_factory):
    return write_llama(tmp_path_factory.mktemp("tiny") / "tiny.gguf")


@pytest.fixture(scope="session")
def scripted_server(scripted_model_path):
    """A server for the scripted model, with a context long enough for endless generation."""
    with ServerProcess(
        scripted_model_path, "--ctx-size", 1 << 17, "--parallel", 2, "--max-queue", 2
    ) as server:
        yield server


@pytest.fixture(scope="session")
def tiny_server(tiny_model_path):
    """A server for a random model, whose KV cache cannot hold all of its sequences."""
    with ServerProcess(
        tiny_model_path, "-c", 160, "--cache-size", 320, "--parallel", 8, "-b", 32
    ) as server:
        yield server
