"""Reading text files in the encodings and line endings that editors produce."""

import pytest

from syclone import InputError
from syclone.utils.text_io import read_lines, read_text

TEXT = "café 🦙\n\nend\n"


@pytest.mark.parametrize("line_ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("bom", "encoding"),
    [("", "utf-8"), *(("\ufeff", f"utf-{x}") for x in ("8", "16-le", "16-be"))],
)
def test_every_encoding_and_line_ending_gives_the_same_text(tmp_path, bom, encoding, line_ending):
    (path := tmp_path / "text").write_text(bom + TEXT, encoding, newline=line_ending)
    assert read_text(path, len(TEXT)) == TEXT
    assert list(read_lines(path.open("rb"), path)) == TEXT.splitlines()
    with pytest.raises(InputError, match="more than"):
        read_text(path, len(TEXT) - 1)


@pytest.mark.parametrize(
    "data", ["café".encode("cp1252"), "abc".encode("utf-16-le"), "abc".encode("utf-32"), b"\xffa"]
)
def test_no_other_encoding_is_guessed(tmp_path, data):
    (path := tmp_path / "text").write_bytes(data)
    with pytest.raises(InputError, match="save it as UTF-8"):
        read_text(path)
    with pytest.raises(InputError, match="save it as UTF-8"):
        list(read_lines(path.open("rb"), path))
