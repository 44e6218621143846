import gzip
import random
from pathlib import Path

import pytest

import trainlib as tl

WESTERN = ["café", "Größe", "niño", "€5", "“quoted”", "É", "°C", "SÃO", "½", "cat", "+AGE-"]
OTHERS = ["猫", "上海", "кошка", "😊", "\u200b", "한", "\x1b[0m"]
LINES = ["data: {{path: {}}}\n", "photo.jpg,{}\n", "{}\n", "{} ", '{{"text": "{}"}}\n']


def read(content):
    Path("file").write_bytes(content)
    with tl.open_text("file") as stream:
        return stream.read()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_short_texts_are_read_as_they_were_written(encoding, caplog):
    draw = random.Random(0)
    words = WESTERN if encoding == "cp1252" else WESTERN + OTHERS
    for _ in range(200):
        line = draw.choice(LINES)
        text = "".join(map(line.format, draw.choices(words, k=draw.choice([1, 2, 10]))))
        assert read(text.encode(encoding)) == text
    assert ("Windows-1252" in caplog.text) == (encoding == "cp1252")


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_a_table_in_utf_16_needs_no_byte_order_mark(encoding):
    assert read("file,label\r\n1.jpg,café\r\n".encode(encoding)) == "file,label\n1.jpg,café\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "cp1252"])
@pytest.mark.parametrize("ascii_bytes", [2**20 - 1, 3 * 2**20])
def test_a_large_file_is_read_right_however_late_its_first_accent_comes(encoding, ascii_bytes):
    text = "a" * ascii_bytes + "été " * 700_000
    assert read(text.encode(encoding)) == text


def test_an_empty_file_is_empty_text():
    assert read(b"") == ""


def test_what_is_not_text_is_named():
    with pytest.raises(tl.UserError, match="file is not text.*unpack it"):
        read(gzip.compress(b"words"))
    with pytest.raises(tl.UserError, match="after 'déjà caf'"):
        read("déjà café".encode()[:-1])
