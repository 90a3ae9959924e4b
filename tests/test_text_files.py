"""Every text that kvext reads is strict UTF-8, whichever way it comes in."""

import io
import re
import sys

import pytest

import kvext
from kvext.cli import pipes
from kvext.cli.main import main
from kvext.errors import InputError
from kvext.text_files import read_text
from tests.checkpoints import talker, tiny

OTHER_ENCODINGS = ["cp1252", "utf-16", "utf-32"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_a_byte_order_mark_and_the_line_ends_make_no_difference(encoding, line_end):
    text = "café\n\u2028日本\n"
    assert read_text(text.replace("\n", line_end).encode(encoding), "the file") == text


def test_an_error_shows_where_the_bad_byte_is():
    message = "notes.txt is not UTF-8 (invalid continuation byte at the end of b'un caf\\xe9')"
    with pytest.raises(InputError, match=re.escape(message)):
        read_text("un café noir".encode("cp1252"), "notes.txt")


@pytest.mark.parametrize("encoding", OTHER_ENCODINGS)
def test_a_config_in_another_encoding_is_refused_by_name(encoding, tmp_path):
    folder = tiny("llama").edited(tmp_path).folder
    (folder / "config.json").write_text('{"name": "modèle"}', encoding)
    with pytest.raises(InputError, match=r"config\.json in .* is not UTF-8"):
        kvext.Model(folder)


@pytest.mark.parametrize("encoding", OTHER_ENCODINGS)
def test_a_schema_in_another_encoding_is_refused_by_name(encoding, tmp_path, capsys):
    path = tmp_path / "schema.json"
    path.write_text('{"const": "café"}', encoding)
    assert main(["generate", str(talker().folder), "Hi", "--json-schema", str(path)]) == 1
    assert f"{path} is not UTF-8" in capsys.readouterr().err


def test_a_bad_or_overlong_line_in_a_pipe_spoils_no_other(monkeypatch):
    longest = "😀" * 63 + "\n"  # with its end, the 64 characters that one token may hold
    lines = [b"\xef\xbb\xbffirst\r\n", b"caf\xe9\n", b"a" * 65 + b"\n", b"a" * 5000 + b"\n"]
    data = b"".join(lines) + longest.encode() + b"last"
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data), "cp1252"))
    assert pipes.read_line(1) == "first\n"
    for message in "is not UTF-8", "tokens is 64", "tokens is 64":
        with pytest.raises(InputError, match=message):
            pipes.read_line(1)
    assert pipes.read_line(1) == longest
    assert pipes.read_line(1) == "last"
    with pytest.raises(EOFError):
        pipes.read_line(1)
