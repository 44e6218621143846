"""Which tokens of a conversation are targets, with templates of the kinds that models have."""

from itertools import groupby
from pathlib import Path

import pytest
import torch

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
            turns("cat", "cat", "assistant", "", "unanswered"),
            [f"{HELP}{USER.format('cat')}[cat<|end|>]\n{USER.format('assistant')}[<|end|>]"],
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


def test_tools_and_their_calls_reach_the_template():
    call = "{{ m.tool_calls[0].name if m.tool_calls else m.content }}"
    save_tokenizer(
        template="{{ tools[0].name if tools }}{% for m in messages %}" + call + "</s>{% endfor %}"
    )
    calling = {"role": "assistant", "content": None, "tool_calls": [{"name": "add"}]}
    result = {"role": "tool", "content": "2"}
    messages = [*turns("1+1"), calling, result, {"role": "assistant", "content": "two"}]
    row = {"messages": messages, "tools": [{"name": "T:"}]}
    assert marked(build(row)) == ["T:1+1</s>[add</s>]2</s>[two</s>]"]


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
    with pytest.raises(tl.UserError, match="2 of 5 .* line 4. Set data.length to 13"):
        build(*rows, length=8)
    for _ in range(2):
        caplog.clear()
        blocks = build(*rows, length=13)
        assert marked(blocks) == ["a\n[b</s>]", "x" * 9 + "\n[b</s>]", f"a\n[{'y' * 11}</s>]"]
        assert list(blocks.sample_lengths) == [4, 12, 14]
        assert "2 of 5 samples in 'train' are left out" in caplog.text and "line 3" in caplog.text
    with pytest.raises(tl.UserError, match="no answer"):
        build(rows[2])


def test_blocks_of_text_have_their_lengths_too():
    Path("a.txt").write_text("abc\ndefgh\nxy\n")
    assert list(language.build_data("a.txt", length=4)["train"].sample_lengths) == [5, 5, 2]


@pytest.mark.parametrize(
    ("template", "row", "message"),
    [
        (CHAT_ML, {"messages": [{"from": "gpt", "value": "a"}]}, "line 2: .*needs a 'role'"),
        (CHAT_ML, {"messages": [{"role": "Human", "content": "a"}]}, "know the role 'human'"),
        (CHAT_ML, {"messages": "a"}, "line 2: 'messages' must be a list"),
        (CHAT_ML, {"prompt": "a", "completion": 7}, "line 2: .*must be text, not 7"),
        (CHAT_ML, {"prompt": "a", "response": "b"}, "line 2 .*'prompt' and 'completion'"),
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
