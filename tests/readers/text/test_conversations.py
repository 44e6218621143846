"""The layouts and the containers that chats come in all give the same samples."""

import json
from datetime import date
from pathlib import Path

import datasets
import pyarrow.parquet
import pytest

import trainlib as tl
from recipes import language
from tests.readers.text.test_chat_template import build, marked, turns
from tests.recipes.language.tiny import save_tokenizer

# It writes all that a row can hold, and encodes the arguments itself.
WITH_TOOLS = (
    "{{ tools | tojson if tools }}{% for m in messages %}{{ m.role }}:{{ m.content }}"
    "{% for call in m.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}</s>{% endfor %}"
    "{{ 'assistant:' if add_generation_prompt }}"
)
ADD, ARGUMENTS = {"name": "add", "parameters": {"type": "object"}}, {"to": "été", "n": 1}
CALL = {"name": "add", "arguments": ARGUMENTS}
CALLING = (
    '[{"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}]'
    'user:a</s>assistant:[{"name": "add", "arguments": {"to": "été", "n": 1}}</s>]'
    "tool:2</s>assistant:[two</s>]"
)


@pytest.fixture(autouse=True)
def tokenizer(fresh_start):
    save_tokenizer(template=WITH_TOOLS)


def share_gpt(*pairs):
    return [{"from": speaker, "value": value} for speaker, value in pairs]


def calling(result="tool", **call):
    ending = [{"role": result, "content": "2"}, {"role": "assistant", "content": "two"}]
    return [*turns("a"), {"role": "assistant", "content": None, **call}, *ending]


def wrapped(function):
    return [{"type": "function", "function": function}]


def read(path, **options):
    return marked(language.build_data(path, path, tokenizer="tokenizer", **options)["train"])


@pytest.mark.parametrize("column", ["text", "messages"])
def test_each_layout_gives_the_same_sample(column, caplog):
    spoken = share_gpt(("human", "a\n\nb"), ("gpt", "c"))
    rows = [
        {"messages": turns("a\n\nb", "c", system="S")},
        {"messages": json.dumps(turns("a\n\nb", "c", system="S"), indent=1)},
        {"system": "S", "prompt": "a\n\nb", "completion": "c"},
        {"system": "S", "conversations": spoken},
        {"conversations": share_gpt(("system", "S")) + spoken},
        {"system": "S", "instruction": "a", "input": "b", "output": "c"},
        {"system": "S", "instruction": "a", "context": "b", "response": "c"},
        {"system": "S", "instruction": "a", "input": "", "context": "b", "output": "c"},
        {"system": "S", "instruction": "a\n\nb", "input": "", "output": "c"},
        {"system": "S", "instruction": "a\n\nb", "output": "c", "history": None},
    ]
    expected = "system:S</s>user:a\n\nb</s>assistant:[c</s>]"
    assert marked(build(*rows, column=column)) == [expected] * len(rows)
    Path("a.csv").write_text('System,Instruction,Input,Output\nS,a,b,c\nS,"a\n\nb",,c\n')
    assert read("a.csv", column=column) == [expected] * 2
    Path("a.csv").write_text("System,Instruction,Context,Response\nS,a,b,c\n")
    assert read("a.csv", column=column) == [expected]
    assert "WARNING" not in caplog.text


def test_earlier_turns_are_learnt_unless_their_weight_is_0():
    unwanted = turns("a", "b", "c", "d")
    unwanted[1]["weight"] = 0
    rows = {"instruction": "c", "output": "d", "history": [["a", "b"]]}, {"messages": unwanted}
    assert marked(build(*rows)) == [
        "user:a</s>assistant:[b</s>]user:c</s>assistant:[d</s>]",
        "user:a</s>assistant:b</s>user:c</s>assistant:[d</s>]",
    ]


def test_each_way_to_write_a_tool_call_gives_the_same_sample():
    encoded = CALL | {"arguments": json.dumps(ARGUMENTS)}
    spoken = ("human", "a"), ("function_call", json.dumps(CALL)), ("observation", "2")
    rows = [
        {"tools": wrapped(ADD), "messages": calling(tool_calls=wrapped(CALL))},
        {"tools": wrapped(ADD), "messages": calling(tool_calls=wrapped(encoded))},
        {"tools": [ADD], "messages": calling(tool_calls=[CALL | {"id": "7"}])},
        {"functions": [ADD], "messages": calling("function", function_call=encoded)},
        {"tools": json.dumps([ADD]), "conversations": share_gpt(*spoken, ("gpt", "two"))},
    ]
    assert marked(build(*rows, length=256)) == [CALLING] * len(rows)


@pytest.mark.parametrize("pasted", ["'' + call.function.arguments", "call.function.arguments"])
@pytest.mark.parametrize("arguments", [ARGUMENTS, json.dumps(ARGUMENTS)])
def test_a_template_that_pastes_the_arguments_in_gets_them_as_json(pasted, arguments):
    written = "call.function.name }}{{ " + pasted
    save_tokenizer(template=WITH_TOOLS.replace("call.function | tojson", written))
    (sample,) = marked(build({"messages": calling(tool_calls=[CALL | {"arguments": arguments}])}))
    assert '[add{"to": "été", "n": 1}</s>]' in sample


ROWS = [
    {"tools": wrapped(ADD), "messages": calling(tool_calls=wrapped(CALL))},
    {"tools": None, "messages": calling(tool_calls=wrapped({"name": "f", "arguments": {"x": 2}}))},
]


def test_parquet_and_saved_datasets_give_the_samples_of_json():
    """Arrow's structs give each call the other's arguments too, as nulls."""
    expected = marked(build(*ROWS, length=256))
    Path("repository/data").mkdir(parents=True)
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS), "repository/data/train.parquet")
    rows = datasets.Dataset.from_json("a.jsonl")
    rows.to_parquet("a.parquet")
    rows.save_to_disk("one")
    datasets.DatasetDict(train=rows.select([0]), test=rows).save_to_disk("several")
    for path in ("repository/data/train.parquet", "repository", "a.parquet", "one", "several:test"):
        assert read(path, length=256) == expected, path
    assert read("several", length=256) == [CALLING]
    with pytest.raises(tl.UserError, match="no split 'dev'.*train, test"):
        read("several:dev")


def test_a_name_that_is_no_file_goes_to_the_hub_with_its_subset(monkeypatch):
    datasets.Dataset.from_list([{"prompt": "a", "completion": "b"}]).save_to_disk("cache")
    asked = []

    def load_dataset(*arguments, keep_in_memory):
        asked.append(arguments)
        return {"train_sft": datasets.load_from_disk("cache")}

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    assert read("team/chats-v1.5:short:train_sft") == ["user:a</s>assistant:[b</s>]"]
    for misspelt in ("data/chats.jsonl", "cache/chats", "chats"):
        with pytest.raises(tl.UserError, match="not a file"):
            read(misspelt)
    assert set(asked) == {("team/chats-v1.5", "short")}


def test_bad_parquet_is_named():
    Path("a.parquet").write_text("text")
    with pytest.raises(tl.UserError, match="a.parquet as Parquet"):
        read("a.parquet")
    call = {"name": "f", "arguments": {"on": date(2020, 1, 1)}}
    rows = pyarrow.Table.from_pylist([{"messages": calling(tool_calls=[call])}])
    pyarrow.parquet.write_table(rows, "a.parquet")
    with pytest.raises(tl.UserError, match="row 1: .*date"):
        read("a.parquet")


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"messages": calling(tool_calls=[CALL | {"arguments": "{'a': 1}"}])}, "'arguments'.*JSON"),
        ({"messages": calling(tool_calls=["add"])}, "tool call must hold objects"),
        ({"messages": str(turns("a", "b"))}, "'messages' is not valid JSON"),
        ({"instruction": "a", "input": 7, "output": "b"}, "'input'.*not 7"),
        ({"instruction": "a", "output": "b", "history": ["a", "b"]}, "'history'"),
        ({"conversations": share_gpt(("human", "a"), ("robot", "b"))}, "role 'robot'"),
    ],
)
def test_a_bad_row_is_named(row, message):
    with pytest.raises(tl.UserError, match=f"line 1: .*{message}"):
        build(row)


PAIR = {"prompt": "a", "completion": "b"}


@pytest.mark.parametrize(
    ("row", "key"),
    [
        ({"instruction": "a", "Input": "x", "output": "b"}, "Input"),
        ({"instruction": "a", "output": "b", "response": "x"}, "response"),
        (PAIR | {"context": "x", "score": 3, "note": " "}, "context"),
        (PAIR | {"rejected": turns("a", "x")}, "rejected"),
        ({"system": "x", "messages": turns("a", "b", system="S")}, "system"),
        ({"messages": [{"role": "user", "content": "a", "file": "x"}, turns("a", "b")[1]]}, "file"),
    ],
)
def test_each_launch_names_a_key_whose_text_is_not_used(row, key, caplog):
    for _ in range(2):
        caplog.clear()
        build(PAIR, row, row)
        assert (
            f"In 'train', 2 of the rows have text that is not used, under the keys ['{key}']. "
            "The first is a.jsonl, line 2."
        ) in caplog.messages


def test_empty_answers_are_left_out_and_counted(caplog):
    rows = PAIR, PAIR | {"completion": ""}, {"messages": turns("a", " \n", "c", "d")}
    assert marked(build(*rows)) == [
        "user:a</s>assistant:[b</s>]",
        "user:a</s>assistant: \n</s>user:c</s>assistant:[d</s>]",
    ]
    assert "2 of the rows have an empty answer, which is left out" in caplog.text
    assert "a.jsonl, line 2" in caplog.text


@pytest.mark.parametrize(
    ("clean", "row"),
    [
        (PAIR, PAIR | {"completion": "old</s> new"}),
        (PAIR, PAIR | {"system": "</s>"}),
        ({"text": "a"}, {"text": "old</s> new"}),
    ],
)
def test_rows_that_hold_a_special_token_are_counted_and_named(clean, row, caplog):
    build(clean, row, row)
    assert "2 of the rows hold the text </s>" in caplog.text and "a.jsonl, line 2" in caplog.text


def test_the_byte_tokenizers_special_tokens_are_named_too(caplog):
    Path("a.txt").write_text("new\n<s>old</s>\n")
    language.build_data("a.txt", "a.txt")
    assert "1 of the rows hold the text </s>" in caplog.text and "a.txt, line 2" in caplog.text
