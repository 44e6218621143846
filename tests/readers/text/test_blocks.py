"""How text becomes blocks: the tokenizer's conventions, and lines of any length."""

import json
import tracemalloc
from pathlib import Path

import pytest

from recipes import language
from tests.recipes.language.tiny import BOS, EOS, all_of, save_tokenizer, some_text


def blocks_of(file, **options):
    return all_of(language.build_data(file, file, tokenizer="tokenizer", **options)["train"])


def write_both(texts):
    Path("a.txt").write_text("".join(f"{text}\n" for text in texts))
    Path("a.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))


def overlapping(tokens, length):
    return [tokens[i : i + length + 1] for i in range(0, len(tokens) - 1, length)]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["bytes", "spaces"])
def test_blocks_are_those_of_tokenizing_the_whole_text_at_once(kind, monkeypatch):
    monkeypatch.setattr("trainlib.readers.text.blocks._MOST_CHARACTERS", 700)
    monkeypatch.setattr("trainlib.readers.text.corpus._PIECE", 100)
    tokenizer = save_tokenizer(kind=kind)
    texts = [some_text(900 if n % 30 == 0 else n % 7, n).replace("\n", "") for n in range(70)]
    write_both(texts)
    packed_text = overlapping(tokenizer.encode("\n".join(texts) + "\n"), 16)
    packed_documents = overlapping([t for x in texts for t in [*tokenizer.encode(x), EOS]], 16)
    assert blocks_of("a.txt", length=16) == packed_text
    assert blocks_of("a.jsonl", length=16) == packed_documents
    lines = [[*tokenizer.encode(text), EOS] for text in texts if text.strip()]
    expected = [block for line in lines for block in overlapping(line, 16)]
    assert blocks_of("a.txt", length=16, pack=False) == expected


@pytest.mark.slow
@pytest.mark.parametrize("pack", [True, False])
def test_memory_does_not_follow_the_length_of_a_file_that_is_one_line(pack, monkeypatch):
    monkeypatch.setattr("trainlib.readers.text.blocks._MOST_CHARACTERS", 4000)
    monkeypatch.setattr("trainlib.readers.text.corpus._PIECE", 50)
    monkeypatch.setattr("trainlib.readers.text.cache._BATCH_SIZE", 4000)
    tokenizer, peaks = save_tokenizer(), []
    for words in (1000, 5000, 20_000):  # The first run imports things.
        text = some_text(words).replace("\n", "")
        Path("a.txt").write_text(text)
        tracemalloc.start()
        data = language.build_data("a.txt", tokenizer="tokenizer", pack=pack, length=256)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 1.5 * peaks[1]
    train, val = (all_of(blocks) for blocks in data.values())
    assert len(val) / len(train) == pytest.approx(0.05, abs=0.02)
    parts = [[part[0][0], *(t for block in part for t in block[1:])] for part in (train, val)]
    assert "".join(tokenizer.decode(parts, skip_special_tokens=True)) == text


@pytest.mark.parametrize("pack", [True, False])
@pytest.mark.parametrize("file", ["a.txt", "a.jsonl"])
def test_each_block_starts_with_bos_if_the_tokenizer_adds_it(file, pack):
    tokenizer = save_tokenizer(adds_bos=True)
    texts = [some_text(n, n).replace("\n", "") + "cat" for n in range(30)]
    write_both(texts)
    blocks = blocks_of(file, length=8, pack=pack)
    assert all(b[0] == BOS and b[1] != BOS and len(b) <= 9 for b in blocks)
    targets = [token for block in blocks for token in block[1:] if token != BOS]
    if pack and file == "a.txt":
        assert targets == tokenizer.encode(Path(file).read_text())[1:]
    else:
        assert targets == [token for text in texts for token in [*tokenizer.encode(text)[1:], EOS]]
        assert all(b[i + 1] == BOS for b in blocks for i in range(len(b) - 1) if b[i] == EOS)


def test_bos_is_what_the_tokenizer_adds_and_not_what_it_names():
    write_both(["cat"])
    cat = save_tokenizer(adds_bos=False).encode("cat")
    assert blocks_of("a.jsonl") == [[*cat, EOS]]
    save_tokenizer(adds_bos=True, bos="</s>")  # As OPT's does.
    assert blocks_of("a.jsonl") == [[EOS, *cat, EOS]]
