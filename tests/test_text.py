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


@pytest.mark.parametrize("character", ["é", "’", "猫", "😊"])  # noqa: RUF001
@pytest.mark.parametrize("lines", [1, 3, 1000])
def test_utf_8_that_is_cut_inside_a_character_is_refused_with_the_place(character, lines):
    whole, encoded = f"a {character} b\n".encode() * lines, character.encode()
    for cut in range(1, len(encoded)):
        head, tail = encoded[:cut], encoded[cut:]
        with pytest.raises(tl.UserError, match="utf-8 in line 1, at its first byte"):
            read(tail + whole)
        for rest in (head, head + b" " + whole, tail + whole, b"\xff" + whole):
            with pytest.raises(tl.UserError, match=rf"utf-8 in line {lines + 1}, after .*\\nhere'"):
                read(whole + b"here" + rest)


def test_a_bad_byte_is_found_however_far_it_is_from_the_other_accents():
    plain = b"plain\n" * 600_000
    with pytest.raises(tl.UserError, match="line 1, after 'caf'"):
        read(b"caf\xc3\n" + plain + "café".encode())
    with pytest.raises(tl.UserError, match="line 600002, after .*caf'"):
        read("café \ufffd\n".encode() + plain + b"caf\xc3\n")


def test_utf_16_that_is_cut_is_refused_with_the_place():
    with pytest.raises(tl.UserError, match=r"line 2, after 'one\\ntw'"):
        read("one\ntwo".encode("utf-16")[:-1])


def test_windows_1252_may_hold_bytes_that_happen_to_be_utf_8(caplog):
    text = "x\nÜber „groß“ und «\xa0l'été\xa0»\n"
    assert read(text.encode("cp1252")) == text
    assert "line 2, after 'x\\n': reading it as Windows-1252" in caplog.text
