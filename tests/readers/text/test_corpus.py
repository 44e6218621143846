"""The kinds of file that a corpus can be, and what is cached of them."""

import csv
import json
import os
import shutil
import sys
from pathlib import Path

import datasets
import pytest

import trainlib as tl
from recipes import language
from tests.recipes.language.tiny import all_of, save_tokenizer, text_of
from tests.support import ROOT, run_commands

LINES = ["café", "", "a\u2028b", "the end"]
TEXTS = ['"Hi", she said; twice', "two\nlines\twith a tab", "NA", "007", "[1], {2}", "the end"]


def documents(file, **options):
    blocks = language.build_data(file, file, pack=False, **options)["train"]
    return [text.removesuffix("</s>") for text in text_of(blocks)]


def test_packed_text_has_each_token_as_a_target_once_and_its_end_held_out():
    Path("a.txt").write_text("abc\ndefgh\nxy\n")
    data = language.build_data("a.txt", length=4)
    assert (text_of(data["train"]), text_of(data["val"])) == (["abc\nd", "defgh", "h\n"], ["xy\n"])
    Path("a.txt").write_text("abc\ndefgh\nzz\n")
    assert text_of(language.build_data("a.txt", length=4)["val"]) == ["zz\n"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_text_and_json_lines_as_people_save_them(encoding):
    rows = [json.dumps({"id": line or 0, "body": line}, ensure_ascii=False) for line in LINES]
    Path("a.txt").write_text("\n".join(LINES), encoding, newline="\r\n")
    Path("a.JSONL").write_text("\n\n".join(rows), encoding, newline="\r\n")
    for file in ("a.txt", "a.JSONL"):
        data = language.build_data(file, column="body", pack=False)
        assert text_of(data["train"]) == ["café</s>", "a\u2028b</s>"]
    packed = language.build_data("a.JSONL", column="body")
    assert text_of(packed["train"]) == ["café</s></s>a\u2028b</s>"]


def test_a_windows_encoding_is_refused():
    Path("a.txt").write_text("plain\n“café”\nend\n", "cp1252")
    with pytest.raises(tl.UserError, match="a.txt, line 2 .*UTF-8"):
        language.build_data("a.txt")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"text": "a"}\n{"text": "b"}\n{"txt": "c"}', "line 3: .* no text .* keys are: txt"),
        ('{"text": "a"}\n{"text": \n{"text": "c"}', "a.jsonl, line 2 .*JSON"),
        ("", "has no rows"),
        ('{"text": "a"}\n{"text": ' + "[" * 200_000 + "}", "line 2 is not valid JSON"),
        ('{"text": "a"}\n{"text": "b", "n": ' + "1" * 5000 + "}", "line 2 is not valid JSON"),
    ],
    ids=["key", "cut", "empty", "deep", "huge number"],
)
def test_a_bad_line_is_named(content, message):
    Path("a.jsonl").write_text(content)
    with pytest.raises(tl.UserError, match=message):
        language.build_data("a.jsonl")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("file", "delimiter"), [("a.csv", ","), ("a.CSV", ";"), ("a.csv", "\t"), ("a.tsv", "\t")]
)
def test_a_table_gives_the_column_of_each_row(file, delimiter, encoding):
    rows = [["My corpus"], [], ["id", "Body "], *enumerate(TEXTS), ["", ""]]
    with Path(file).open("w", encoding=encoding, newline="") as stream:
        csv.writer(stream, delimiter=delimiter).writerows(rows)
    assert documents(file, column="body") == TEXTS
    assert text_of(language.build_data(file, column="body")["val"]) == ["the end</s>"]


def test_tables_that_quote_nothing():
    Path("a.tsv").write_text('text\tid\n"Hi", she said\t1\n"open\t2\n')
    assert documents("a.tsv") == ['"Hi", she said', '"open']
    Path("a.csv").write_text('text\none, two\n"three, four"\n')
    assert documents("a.csv") == ["one, two", "three, four"]


def test_a_space_after_the_delimiter_is_text_unless_the_header_has_one_too():
    Path("a.csv").write_text('id, text\n1, "one, two"\n2, three\n')
    assert documents("a.csv") == ["one, two", "three"]
    Path("a.csv").write_text("text,Text\n one,two\n")
    assert documents("a.csv") == [" one"]


@pytest.mark.parametrize("indent", [None, 2])
def test_a_json_array_gives_the_column_of_each_row(indent):
    Path("a.json").write_text(json.dumps([{"n": [1], "text": t} for t in TEXTS], indent=indent))
    assert documents("a.json") == TEXTS
    Path("a.json").write_text(json.dumps(TEXTS, indent=indent))
    assert documents("a.json") == TEXTS


@pytest.mark.slow
def test_a_cell_may_be_long():
    Path("a.csv").write_text(f"id,text\n1,{'x' * 140_000}\n")
    assert documents("a.csv", length=200_000) == ["x" * 140_000]


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("a.csv", "id,body\n1,a\n", "'text'.*data.column"),
        ("a.csv", "id,text\n", "has no rows"),
        ("a.csv", 'id,text\n1,"a\nb"\n2,c, d\n', "line 4 has more cells"),
        ("a.csv", 'id,text\n1,a\n2,"b\n3,c\n', "line 3: .*quotes"),
        ("a.csv", "id,text\n1,a\n2\n", "line 3: .* no text"),
        ("a.json", '[{"text": "a"}, {"text": 1}]', "row 2: .* no text"),
        ("a.json", '[{"text": "a"}, {"text": "b', "line 1 is not valid JSON: .*column"),
        ("a.json", '[{"text": "a"}', "line 1 is not valid JSON: .*column"),
        ("a.json", '[{"text": "a"}]\n[{"text": "b"}]', "a.json, line 2 .*JSON"),
        ("a.json", '{\n"data": [{"text": "a"}]\n}', "keys are: data.* save that array alone"),
        ("a.json", '{"rows": [\n{"text": "a"}\n]}', "keys are: rows.* save that array alone"),
        ("a.json", '{"data": [{"text": "a"}]}', "keys are: data.* save that array alone"),
        ("a.json", '{\n"text": "a"\n}\n{\n"text": "b"\n}', "line 4 .*one array of objects"),
        ("a.txt", '# Chats\n{"text": "a"}\n{"text": "b"}', "line 1 is not valid JSON"),
        ("a.csv", "Title\nprompt,completion,completion\na,b,\n", "line 2 has two columns 'compl"),
        ("a.csv", "id,text\n1,a\nid,text\n2,b\n", "line 3 repeats the header"),
        ("a.csv", 'id,text\n1,a\n\ufeff"Text","ID"\nb,2\n', "line 3 repeats the header"),
        ("a.tsv", 'id\ttext\n0\ta\n1\t"To be\n2\tb\n3\t6 ft 2"\n', "line 3: .*joins lines"),
        ("a.csv", 'id,text\n0,"a, b"\n1,"To be\n2,6 ft 2"\n', "line 3: .*joins lines"),
        ("a.txt", "", "not a file with text"),
        ("a.json", "[]", "has no rows"),
        ("a.jsonl", '{"text": "a\\ud83d"}', "line 1: .*ud83d"),
        ("a.txt", "one short line\n", "too few lines"),
        ("a.txt", "one\n2", "too little text for the 'val' split"),
    ],
)
def test_a_bad_file_is_named(file, content, message):
    Path(file).write_text(content)
    with pytest.raises(tl.UserError, match=message):
        language.build_data(file)


def test_a_corpus_that_is_cut_inside_a_character_is_named():
    Path("a.txt").write_bytes("été\n".encode() * 50 + b"\xa9t\xc3\xa9\n")
    with pytest.raises(tl.UserError, match="line 51"):
        language.build_data("a.txt")


def test_blank_lines_at_the_end_are_not_all_that_is_held_out():
    Path("a.jsonl").write_text('{"text": "a"}\n{"text": "b"}\n\n\n')
    assert text_of(language.build_data("a.jsonl")["val"]) == ["b</s>"]


def test_an_edit_that_keeps_size_and_time_changes_the_text_and_the_hash_and_a_copy_does_not():
    file = Path("a.txt")
    file.write_text("a cat\nthe end\n")
    before, times = language.build_data("a.txt"), file.stat()
    shutil.copy(file, "copy.txt")
    file.write_text("a dog\nthe end\n")
    os.utime(file, ns=(times.st_atime_ns, times.st_mtime_ns))
    after = language.build_data("a.txt", "copy.txt")
    assert text_of(after["train"]) == ["a dog\nthe end\n"]
    assert after["train"].content_hash != before["train"].content_hash
    assert after["val"].content_hash == before["train"].content_hash == before["val"].content_hash


@pytest.mark.slow
def test_another_launch_tokenizes_only_if_the_tokenizer_has_changed():
    Path("a.txt").write_text("the cat\nsat on\n")
    save_tokenizer()
    first = language.build_data("a.txt", tokenizer="tokenizer")["train"][0]
    language.build_data("a.txt")
    shutil.move("a.txt", "b.txt")
    launch = f"""
import sys
sys.path.insert(0, {str(ROOT)!r})
from recipes.language import build_data
from trainlib.readers.text import blocks, corpus
corpus._pieces_of_lines = blocks.encode = lambda *arguments: None
assert build_data("b.txt", tokenizer="tokenizer")["train"][0] == {first}
build_data("b.txt")
"""
    run_commands([sys.executable, "-c", launch])
    save_tokenizer(adds_bos=True)
    assert language.build_data("b.txt", tokenizer="tokenizer")["train"][0] == [0, *first]


@pytest.mark.parametrize("file", ["a.jsonl.txt", "a.jl", "a"])
def test_json_is_read_as_rows_under_any_name(file):
    rows = [{"text": text} for text in TEXTS]
    for content in ("\n".join(["", *map(json.dumps, rows)]), json.dumps(rows, indent=1)):
        Path(file).write_text(content, "utf-8-sig")
        assert documents(file) == TEXTS


def test_plain_text_may_begin_with_a_bracket_and_quote_json():
    lines = ["[1] {a}", '{"text": "a"}']
    Path("a.txt").write_text("\n".join(lines))
    assert documents("a.txt") == lines


@pytest.mark.parametrize(
    "texts", [["Dear Sir\nThanks, Bob"], ["Count\n1,000", "Roses are red\nand so on"]]
)
def test_a_text_with_lines_and_commas_is_not_taken_for_joined_rows(texts):
    with Path("a.csv").open("w", newline="") as stream:
        csv.writer(stream).writerows([("id", "text"), *enumerate(texts)])
    assert documents("a.csv") == texts


def test_what_may_be_joined_rows_is_named_in_a_file_that_quotes_other_texts(caplog):
    Path("a.csv").write_text('id,text\n0,"two\nlines"\n1,"To be\n2,6 ft 2"\n')
    assert documents("a.csv") == ["two\nlines", "To be\n2,6 ft 2"]
    assert "a.csv, line 4" in caplog.text


def test_unread_columns_may_share_a_name_and_a_word_may_be_that_of_the_only_column():
    Path("a.csv").write_text("note,text,note\n1,a,2\n")
    assert documents("a.csv") == ["a"]
    Path("a.csv").write_text("text\ntest\ntext\n")
    assert documents("a.csv") == ["test", "text"]


def test_each_dataset_gives_its_own_text_where_small_ones_are_kept_in_memory(monkeypatch):
    monkeypatch.setattr(datasets.config, "IN_MEMORY_MAX_SIZE", 1e9)
    for name in ("cats", "dogs"):
        datasets.Dataset.from_dict({"text": [name]}).save_to_disk(name)
        Path(f"{name}-files").mkdir()
        Path(f"{name}-files/train.jsonl").write_text(json.dumps({"text": name}))
        assert documents(name) == documents(f"{name}-files") == [name]


@pytest.mark.parametrize(
    "damage",
    [
        lambda file: os.truncate(file, 100),
        lambda file: file.write_bytes(file.read_bytes().replace(b"f", b"g")),
        Path.unlink,
    ],
    ids=["cut", "changed", "deleted"],
)
def test_a_damaged_cache_is_built_again(damage, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", Path("cache").absolute())
    Path("a.txt").write_text("coffee\n" * 100)
    before = all_of(language.build_data("a.txt")["train"])
    files = list(Path("cache").rglob("*.arrow"))
    assert files
    for file in files:
        damage(file)
    assert all_of(language.build_data("a.txt")["train"]) == before


def test_a_cache_that_cannot_be_written_is_named(monkeypatch):
    Path("a.txt").write_text("a cat\nthe end\n")
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", Path("a.txt/cache"))
    with pytest.raises(tl.UserError, match="a.txt/cache.*HF_HOME"):
        language.build_data("a.txt")
