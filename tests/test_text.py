import gzip
from pathlib import Path

import pytest

import trainlib as tl


def read(content):
    Path("file").write_bytes(content)
    with tl.open_text("file") as stream:
        return stream.read()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("text", ["", "a", "猫", "café €5\n한 😊 \ufffd\n"])
def test_a_text_is_read_as_it_was_written(text, encoding):
    assert read(text.encode(encoding)) == text


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_a_table_in_utf_16_needs_no_byte_order_mark(encoding):
    assert read("file,label\r\n1.jpg,café\r\n".encode(encoding)) == "file,label\n1.jpg,café\n"


@pytest.mark.parametrize(
    ("word", "encoding"),
    [("café", "cp1252"), ("кошка", "cp1251"), ("gęślą", "cp1250"), ("你好", "gbk"), ("猫", "sjis")],
)
def test_no_code_page_is_guessed(word, encoding):
    with pytest.raises(tl.UserError, match="file, line 3 .* as UTF-8"):
        read(f"file,label\r\n1.jpg,cat\r\n2.jpg,{word}\r\n".encode(encoding))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_cut_character_is_named_however_late_it_comes(encoding):
    text = "\ufffd\n" + "plain\n" * 5000 + "café"
    with pytest.raises(tl.UserError, match="line 5002 "):
        read(text.encode(encoding)[:-1])


def test_a_compressed_file_is_named():
    with pytest.raises(tl.UserError, match="file, line 1 .*unpack it"):
        read(gzip.compress(b"words"))


def test_the_callers_own_decoding_error_is_left_as_it_is():
    Path("file").write_text("sound")
    with pytest.raises(UnicodeDecodeError), tl.open_text("file"):
        b"\xff".decode()
