"""Which tokens of a conversation are targets, with templates of the kinds that models have."""

from collections import Counter
from itertools import groupby
from pathlib import Path

import pytest
import torch
import transformers

import trainlib as tl
from recipes import language
from tests.recipes.language.tiny import CHAT_ML, all_of, save_tokenizer, write_rows

# The answer's text is joined to the prompt's last token by a space, and the template writes BOS.
BRACKETS = (
    "{{ bos_token }}{% for m in messages %}{% if m.role == 'user' %}"
    "{{ '(' + m.content + ') ' }}{% else %}{{ m.content | trim + eos_token }}{% endif %}"
    "{% endfor %}"
)
# Another token follows the last turn of a finished conversation.
CLOSED = CHAT_ML + "{% if not add_generation_prompt %}{{ eos_token }}{% endif %}"
# Earlier answers lose their reasoning.
FORGETFUL = CHAT_ML.replace("m.content", "(m.content if loop.last else m.content.split('|')[-1])")
# The prompt opens a part that no finished turn has.
THINKING = CHAT_ML.replace("assistant\n", "assistant\nthink:")
# The system message is put into the last message, if that is the user's.
MOVING = (
    "{% for m in messages[1:] %}{% if m.role == 'user' %}"
    "{{ '(' + (messages[0].content if loop.last else '') + m.content + ')' }}"
    "{% else %}{{ m.content + eos_token }}{% endif %}{% endfor %}"
)
# Nothing but the next turn ends an answer.
UNENDED = (
    "{% for m in messages %}{{ m.role + ':' + m.content + '\n' }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
HELP, USER = "<|start|>system\nHelp.<|end|>\n", "<|start|>user\n{}<|end|>\n<|start|>assistant\n"


def turns(*texts, system=None):
    roles = ["user", "assistant"] * len(texts)
    first = [{"role": "system", "content": system}] if system else []
    return first + [{"role": r, "content": text} for r, text in zip(roles, texts, strict=False)]


def build(*rows, **options):
    write_rows(rows)
    return language.build_data("a.jsonl", "a.jsonl", tokenizer="tokenizer", **options)["train"]


def marked(blocks):
    """Each sample's text, with its targets in brackets."""
    tokenizer, texts = language.load_tokenizer(blocks.tokenizer), []
    for sample in all_of(blocks):
        pairs, text = zip(sample["tokens"], sample["labels"], strict=True), ""
        for is_target, run in groupby(pairs, lambda pair: pair[0] == pair[1]):
            part = tokenizer.decode([token for token, _ in run])
            text += f"[{part}]" if is_target else part
        texts.append(text)
    return texts


@pytest.mark.parametrize(
    ("template", "messages", "expected"),
    [
        (
            CHAT_ML,
            turns("cat", "cat", "assistant", "user", "unanswered"),
            [f"{HELP}{USER.format('cat')}[cat<|end|>]\n{USER.format('assistant')}[user<|end|>]"],
        ),
        (
            CLOSED,
            turns("a", "b", "c", "d", system="S"),
            [
                f"<|start|>system\nS<|end|>\n{USER.format('a')}[b<|end|>]\n{USER.format('c')}[d<|end|>]"
            ],
        ),
        (BRACKETS, turns("a", " cat ", "c", "mat"), ["<s>(a)[ cat</s>](c)[ mat</s>]"]),
        (
            FORGETFUL,
            turns("a", "why|b", "c", "so|d"),
            [
                f"{HELP}{USER.format('a')}[why|b<|end|>]",
                f"{HELP}{USER.format('a')}b<|end|>\n{USER.format('c')}[so|d<|end|>]",
            ],
        ),
        (THINKING, turns("a", "b"), [f"{HELP}{USER.format('a')}[b<|end|>]"]),
        (MOVING, turns("a", "b", "c", "d", system="S"), ["(Sa)[b</s>]", "(a)b</s>(Sc)[d</s>]"]),
        (
            UNENDED,
            turns("a", "b", "c", "d"),
            ["user:a\nassistant:[b</s>]", "user:a\nassistant:b\nuser:c\nassistant:[d</s>]"],
        ),
    ],
    ids=["default system", "closed", "brackets", "forgetful", "thinking", "moving", "unended"],
)
def test_the_targets_are_the_answers_with_their_ends(template, messages, expected):
    save_tokenizer(template=template, adds_bos=True)
    assert marked(build({"messages": messages})) == expected


@pytest.mark.parametrize("kind", ["bytes", "spaces"])
def test_tokens_and_targets_are_those_that_transformers_finds_in_a_template_with_marks(kind):
    with_marks = CHAT_ML.replace(
        "{{ '<|start|>' + m.role + '\n' + m.content + '<|end|>\n' }}",
        "{{ '<|start|>' + m.role + '\n' }}{% if m.role == 'assistant' %}{% generation %}"
        "{{ m.content + '<|end|>' }}{% endgeneration %}{% else %}{{ m.content + '<|end|>' }}"
        "{% endif %}{{ '\n' }}",
    )
    messages = turns("the cat", "sat on été", "a mat", "the 猫", system="it's")
    expected = save_tokenizer(kind=kind, template=CHAT_ML).apply_chat_template(
        messages, chat_template=with_marks, return_dict=True, return_assistant_tokens_mask=True
    )
    sample = build({"messages": messages})[0]
    assert sample["tokens"] == expected["input_ids"][:-1]  # The last line break teaches nothing.
    assert [label >= 0 for label in sample["labels"]] == expected["assistant_masks"][:-1]


def test_other_ways_to_write_a_conversation():
    save_tokenizer(template=CHAT_ML)
    one = f"{HELP}{USER.format('a')}[b<|end|>]"
    parts = [{"type": "text", "text": "a"}]
    assert marked(
        build(
            {"prompt": "a", "completion": "b", "messages": None},
            {"prompt": "unused", "messages": turns(parts, "b")},
            {"system": "S", "prompt": "a", "completion": "b"},
            {"prompt": turns("a", "b", "c"), "completion": [{"role": "assistant", "content": "d"}]},
        )
    ) == [
        one,
        one,
        one.replace("Help.", "S"),
        f"{HELP}{USER.format('a')}b<|end|>\n{USER.format('c')}[d<|end|>]",
    ]
    assert marked(build({"dialogue": turns("a", "b")}, column="dialogue")) == [one]
    Path("a.csv").write_text("Prompt;Completion\na;b\n")
    assert marked(language.build_data("a.csv", "a.csv", tokenizer="tokenizer")["val"]) == [one]


CALL = {"name": "add", "arguments": {"to": 17}}
NAMES_ONLY = CHAT_ML.replace(
    "m.content", "(m.tool_calls[0].function.name if m.tool_calls else m.content)"
)
NO_SYSTEM = BRACKETS.replace("in messages", "in messages if m.role != 'system'")


@pytest.mark.parametrize(
    ("template", "more", "row", "missing"),
    [
        (CHAT_ML, {"tool_calls": [CALL]}, {}, "tool_calls, at 'add'"),
        (NAMES_ONLY, {"content": "", "tool_calls": [CALL]}, {}, "at 'to'"),
        (CHAT_ML, {"reasoning_content": "why"}, {}, "reasoning_content, at 'why'"),
        (CHAT_ML, {}, {"tools": [{"name": "add"}]}, "the tool, at 'add'"),
        (NO_SYSTEM, {}, {"system": "Be."}, "'system'"),
        (
            CHAT_ML.replace("m.content", "m.content.split('</think>')[-1]"),
            {"content": "<think>why</think>b"},
            {},
            "content, at 'why",
        ),
    ],
    ids=["call", "arguments", "reasoning", "tools", "system", "think"],
)
def test_a_template_that_leaves_out_what_the_row_says_stops_the_run(template, more, row, missing):
    save_tokenizer(template=template)
    messages = [*turns("a"), {"role": "assistant", "content": "b", **more}]
    with pytest.raises(tl.UserError, match=f"line 1: .*leaves out .*{missing}"):
        build({"messages": messages, **row})


def test_a_template_may_escape_a_text_and_open_its_reasoning_in_the_prompt():
    content = "(m.content | tojson if m.role == 'user' else m.content.replace('\n', ' '))"
    save_tokenizer(template=THINKING.replace("think:", "<think>").replace("m.content", content))
    (sample,) = marked(build({"messages": turns('"a"\nnext', "<think>why\nso</think>b")}))
    assert sample.endswith("<think>[why so</think>b<|end|>]")


def test_the_space_before_an_answer_is_learnt_and_a_call_may_lack_it():
    answer = "('{' + m.tool_calls[0].function.name if m.tool_calls else ' ' + m.content)"
    save_tokenizer(template=MOVING.replace("m.content + eos_token", answer + " + eos_token"))
    calling = {"role": "assistant", "tool_calls": [{"name": "f"}]}
    rows = [{"messages": [*turns("a", system="S"), last]} for last in (turns("a", "b")[1], calling)]
    assert marked(build(*rows)) == ["(Sa)[ b</s>]", "(Sa)[{f</s>]"]


def test_the_date_that_a_template_writes_is_the_same_on_every_day():
    date = "{{ strftime_now('%d %b %Y') if strftime_now is defined }}"
    save_tokenizer(template=date + BRACKETS)
    assert marked(build({"messages": turns("a", "b")})) == ["26 Jul 2024<s>(a) [b</s>]"]


def test_the_end_tokens_are_those_of_the_answers_in_the_data():
    ending = "('<|end|>' if m.content == 'call' else eos_token)"
    tokenizer = save_tokenizer(template=BRACKETS.replace("eos_token", ending))
    ends = build({"messages": turns("a", "call", "c", "d")}).end_tokens
    assert tokenizer.convert_ids_to_tokens(ends) == ["</s>", "<|end|>"]
    assert build({"text": "a"}).end_tokens == []


def test_a_row_with_a_text_stays_a_document():
    cat = save_tokenizer(template=CHAT_ML).encode("cat</s>")
    assert all_of(build({"text": "cat", "messages": turns("a", "b")})) == [cat]
    assert all_of(build({"messages": "cat"}, column="messages")) == [cat]


def test_without_a_template_a_prompt_and_its_completion_are_joined_and_messages_are_refused():
    save_tokenizer(adds_bos=True)
    assert marked(build({"prompt": "the", "completion": " cat"})) == ["<s>the[ cat</s>]"]
    with pytest.raises(tl.UserError, match="line 1: .*has no chat template"):
        build({"messages": turns("a", "b")})


def test_a_conversation_that_is_too_long_stops_and_one_without_an_answer_is_left_out(caplog):
    save_tokenizer(template=UNENDED.replace("m.role + ':' + ", "").replace("assistant:", ""))
    chats = [turns("a", "b", "z" * 30), turns("x" * 9, "b"), turns("a"), turns("a", "y" * 11), []]
    rows = [{"messages": messages} for messages in chats]
    with pytest.raises(tl.UserError, match="2 of the samples.* line 4. Set data.length to 13"):
        build(*rows, length=8)
    for _ in range(2):
        caplog.clear()
        blocks = build(*rows, length=13)
        assert marked(blocks) == ["a\n[b</s>]", "x" * 9 + "\n[b</s>]", f"a\n[{'y' * 11}</s>]"]
        assert list(blocks.sample_lengths) == [4, 12, 14]
        assert "'train', 2 of the rows are left out" in caplog.text and "line 3" in caplog.text
    with pytest.raises(tl.UserError, match="no answer"):
        build(rows[2])


def test_blocks_of_text_have_their_lengths_too():
    Path("a.txt").write_text("abc\ndefgh\nxy\n")
    assert list(language.build_data("a.txt", length=4)["train"].sample_lengths) == [5, 5, 2]


@pytest.mark.parametrize(
    ("template", "row", "message"),
    [
        (CHAT_ML, {"messages": [{"speaker": "gpt", "text": "a"}]}, "line 2: .*needs a 'role'"),
        (CHAT_ML, {"messages": [{"role": "Asistant", "content": "a"}]}, "know the role 'asistant'"),
        (CHAT_ML, {"messages": "a"}, "line 2: 'messages' must be a list"),
        (CHAT_ML, {"prompt": "a", "completion": 7}, "line 2: .*must be text, not 7"),
        (CHAT_ML, {"prompt": "a", "response": "b"}, "line 2: .*'prompt' and 'completion'"),
        (CHAT_ML, {"messages": turns([{"type": "image"}], "b")}, "line 2: .*must be text"),
        (CHAT_ML, {"text": "a"}, "line 2: .*both conversations and documents"),
        (
            "{{ raise_exception('No system.') if messages[0].role == 'system' }}" + CHAT_ML,
            {"messages": turns("a", "b", system="S")},
            "line 2: .*template refuses this: No system.",
        ),
        ("{{ messages[0].content }}", {"messages": []}, "does not write the assistant's answers"),
        ("{{ messages[-1].content | length }}" + CHAT_ML, {"messages": []}, "cannot be found"),
    ],
)
def test_what_cannot_be_trained_on_is_named(template, row, message):
    save_tokenizer(template=template)
    with pytest.raises(tl.UserError, match=message):
        build({"messages": turns("a question", "b")}, row)


def test_the_loss_is_the_mean_over_the_answers_tokens_and_zero_without_any():
    model = language.build_model({"tokenizer": None, "length": 8}).eval()
    samples = [
        {"tokens": [5, 6, 7], "labels": [-100, -100, 7]},
        {"tokens": [9, 8, 7, 6, 5, 4], "labels": [-100, 8, -100, -100, 5, 4]},
    ]
    alone = [
        model(torch.tensor([s["tokens"]]), labels=torch.tensor([s["labels"]])) for s in samples
    ]
    batch = language.pad(samples)
    assert language.count_items(batch) == 1 + 3
    expected = (alone[0].loss + 3 * alone[1].loss) / 4
    torch.testing.assert_close(language.compute_loss(model, batch), expected)

    loss = language.compute_loss(model, language.pad([{"tokens": [5, 6], "labels": [-100, -100]}]))
    loss.backward()
    assert loss == 0 and not any(weight.grad.any() for weight in model.parameters())


def test_an_answer_is_a_sample_of_its_own_only_where_an_earlier_turn_is_rewritten():
    save_tokenizer(template=FORGETFUL)
    first = f"{HELP}{USER.format('a')}"
    assert marked(build({"messages": turns("a", "b", "c", "why|d", "e", "f", "g", "h")})) == [
        f"{first}[b<|end|>]\n{USER.format('c')}[why|d<|end|>]",
        f"{first}b<|end|>\n{USER.format('c')}d<|end|>\n{USER.format('e')}[f<|end|>]\n"
        f"{USER.format('g')}[h<|end|>]",
    ]


def test_a_template_that_numbers_its_turns_sees_all_of_them():
    save_tokenizer(template=BRACKETS.replace("'(' + m.content", "'(%d' % loop.index + m.content"))
    sample = "<s>(1a) [b</s>](3c) [d</s>](5e) [f</s>]"
    assert marked(build({"messages": turns(*"abcdef")})) == [sample]


@pytest.fixture
def work(monkeypatch):
    """The characters that the tokenizer was given, and the messages that the template was."""
    counts = Counter()
    kind = transformers.PreTrainedTokenizerBase
    encode, render = kind.__call__, kind.apply_chat_template

    def counted_encode(self, text, **options):
        counts["characters"] += sum(map(len, text))
        return encode(self, text, **options)

    def counted_render(self, messages, **options):
        counts["messages"] += len(messages)
        return render(self, messages, **options)

    monkeypatch.setattr(kind, "__call__", counted_encode)
    monkeypatch.setattr(kind, "apply_chat_template", counted_render)
    return counts


def test_the_work_is_linear_in_the_turns(work):
    save_tokenizer(template=CHAT_ML)
    build({"messages": turns(*["cat", "mat"] * 10, system="S")}, length=9000)
    short = work.copy()
    work.clear()
    build({"messages": turns(*["cat", "mat"] * 100, system="S")}, length=9000)
    assert work["characters"] < 12 * short["characters"]
    assert work["messages"] < 12 * short["messages"]


@pytest.mark.parametrize(
    "messages",
    [turns("the cat " * 10**6, "b"), turns(*["cat", "why|mat"] * 500)],
    ids=["8MB", "500"],
)
def test_a_far_too_long_conversation_is_refused_after_little_work(messages, work):
    save_tokenizer(template=FORGETFUL)
    with pytest.raises(tl.UserError, match="a.jsonl, line 2. Set data.length"):
        build({"messages": turns("a", "b")}, {"messages": messages})
    assert work["characters"] < 300_000 and work["messages"] < 3000


def test_a_conversation_of_many_characters_in_few_tokens_fits():
    tokenizer = save_tokenizer(template=BRACKETS)
    tokenizer.add_tokens(["x" * 500])
    tokenizer.save_pretrained("tokenizer")
    assert len(build({"messages": turns("x" * 1000, "b")}, length=16)) == 1
