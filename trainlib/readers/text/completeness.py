"""Check that a chat template has written all that a conversation says.

Templates leave out what they do not know without a word: tools, calls, reasoning, a system message.
"""

import re
from collections.abc import Iterator
from typing import Any

from trainlib.errors import UserError
from trainlib.readers.text.conversations import SAID, Message

_TAG = re.compile(r"</?\|?\w+\|?>")
_WORD = re.compile(r"\w+|[^\w\s\x00-\x1f]")


def check_written(
    context: list[Message], tools: Any, prompt: str, message: Message, answer: str
) -> None:
    """`prompt` must hold the tools and the `context`, and `answer` the assistant's `message`."""
    for tool in tools or ():
        _check("the tool", tool["function"].get("name", ""), prompt)
    for each in context:
        if each["role"] != "assistant":  # Earlier answers may lose their reasoning, as in use.
            _check(f"the message of '{each['role']}'", each["content"], prompt)
    for key in SAID:
        _check(f"the answer's {key}", message.get(key), answer)
    for call in message.get("tool_calls", ()):
        function = call["function"]
        _check("the answer's tool_calls", [function.get("name"), function.get("arguments")], answer)


def _check(what: str, value: Any, written: str) -> None:
    """Stop unless `written` has the words of each text in `value`, in their order.

    A template may change spaces, escape characters, and move tags such as <think> into the prompt.
    """
    for text in _texts(value):
        if written.rfind(text.strip()) >= 0:  # From the end, where a prompt has its last turns.
            continue
        place = 0
        for word in _WORD.finditer(_TAG.sub(" ", text)):
            place = written.find(word[0], place)
            if place < 0:
                missing = word.string[word.start() :]
                raise UserError(
                    f"The chat template leaves out {what}, at {missing!r:.60}, so the model would "
                    "not learn what the row says. Use a tokenizer whose template writes it, or "
                    "take it out."
                )
            place += len(word[0])


def _texts(value: Any) -> Iterator[str]:
    """Its texts, numbers and keys. Templates have their own words for true, false and null."""
    if isinstance(value, dict):
        value = [*value, *value.values()]
    if isinstance(value, list):
        for each in value:
            yield from _texts(each)
    elif value is not None and not isinstance(value, bool):
        yield str(value)
