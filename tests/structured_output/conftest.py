import pytest
from support.grammar_checks import create_processor


@pytest.fixture(scope="module")
def processor(tmp_path_factory):
    return create_processor(tmp_path_factory.mktemp("vocabulary") / "v.gguf")
