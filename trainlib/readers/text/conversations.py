"""Recognise a row that is a conversation, in any of the usual layouts, and check it."""

import json
from contextlib import suppress
from typing import Any, TypedDict

from trainlib.errors import UserError

Message = dict[str, Any]
LAYOUTS = (
    "'messages', 'prompt' and 'completion', 'conversations', or 'instruction' and 'output' or "
    "'response'"
)
# The keys under which an answer can say something.
SAID = ("content", "reasoning_content", "reasoning", "thinking", "refusal")
_QUESTION = ("instruction", "input", "context")
_KEYS = ("messages", "prompt", "completion", "conversations", *_QUESTION, "output", "response")
_OTHER_NAMES = {
    "human": "user",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "model": "assistant",
    "observation": "tool",
    "function": "tool",
    "function_response": "tool",
}


class Conversation(TypedDict):
    messages: list[Message]
    answers: list[int]  # The indices of the messages that are to be learnt.
    has_empty_answer: bool  # Such an answer is not among them.
    tools: list[Any] | None
    is_pair: bool  # Whether it is one prompt and one completion, which need no chat template.


def take_conversation(row: dict[str, Any], column: str) -> Conversation | None:
    """Return a row's conversation, if it has one, and remove the keys that it was read from.

    A text under `column` makes the row a document, whatever else it has.
    """
    keys = row.keys() & chat_columns(column)
    for key in keys & {"messages", "conversations"}:
        if isinstance(row[key], str) and row[key].lstrip("[ \n").startswith("{"):
            row[key] = _parsed(row[key], f"'{key}'")
    if not isinstance(row.get(column, []), list):
        return None

    prompt: list[Message] = []  # It is only context, even where it is the assistant's.
    has_texts = False  # Whether the row gives bare texts, and not messages.
    if keys & {column, "messages"}:
        rest = _messages(row.pop(column if column in row else "messages"))
    elif keys >= {"prompt", "completion"}:
        has_texts = isinstance(row["prompt"], str)
        prompt = _messages(row.pop("prompt"), "user")
        rest = _messages(row.pop("completion"), "assistant")
    elif "conversations" in keys:  # ShareGPT
        rest = _messages(row.pop("conversations"))
    elif "instruction" in keys and keys & {"output", "response"}:
        has_texts = True
        rest = _take_instruction(row)
    else:
        return None
    if row.get("system") and not any(message["role"] == "system" for message in prompt + rest):
        prompt = _messages(row.pop("system"), "system") + prompt

    messages = prompt + rest
    turns = [
        index
        for index, message in enumerate(rest, len(prompt))
        # An assistant that speaks first has no prompt to answer.
        if index and message["role"] == "assistant" and message.get("weight") != 0
    ]
    answers = [index for index in turns if text_keys(messages[index]) & {*SAID, "tool_calls"}]
    tools = row.pop("tools", None) or row.pop("functions", None)
    return {
        "messages": messages,
        "answers": answers,
        "has_empty_answer": answers != turns,
        "tools": _functions(tools, "'tools'") or None,
        "is_pair": has_texts and len(messages) == 2,
    }


def chat_columns(column: str) -> list[str]:
    """The columns that are looked for. One that the user has named does not give way to others."""
    return [column, *_KEYS, "system"] if column in ("text", "messages") else [column]


def text_keys(row: dict[str, Any]) -> set[str]:
    """Return the keys that hold a text that is not blank, a list or an object."""
    return {
        key
        for key, value in row.items()
        if isinstance(value, (str, list, dict)) and value and not str(value).isspace()
    }


def _take_instruction(row: dict[str, Any]) -> list[Message]:
    """Return the messages of a row in the layout of Alpaca or of Dolly."""
    parts = (_text(row.pop(key, ""), key) for key in _QUESTION)
    last = ["\n\n".join(filter(None, parts)), row.pop("output" if "output" in row else "response")]
    messages = []
    for pair in [*_parsed_list(row.pop("history", None), "'history'"), last]:
        if not isinstance(pair, list) or len(pair) != 2:
            raise UserError("'history' must be a list of pairs of a question and its answer.")
        messages += _messages(pair[0], "user") + _messages(pair[1], "assistant")
    return messages


def _messages(value: Any, speaker: str | None = None) -> list[Message]:
    """With a `speaker`, the value may also be the content of one message."""
    if not isinstance(value, list):
        if not speaker:
            raise UserError(f"'messages' must be a list, not {value!r:.60}.")
        value = [{"role": speaker, "content": value}]
    return [_message(each) for each in value]


def _message(given: Any) -> Message:
    # A table that is exported as JSON has null for each key that only other messages have.
    items = given.items() if isinstance(given, dict) else ()
    message = {key: value for key, value in items if value is not None}
    if "role" not in message:  # ShareGPT's names for the two.
        message["role"] = message.pop("from", None)
        message["content"] = message.pop("value", None)
    if not isinstance(message["role"], str):
        raise UserError(f"Each message needs a 'role' and a 'content', unlike {given!r:.100}.")
    role = message["role"].strip().lower()
    calls = message.pop("tool_calls", None) or message.pop("function_call", None)
    if role == "function_call":
        role, calls = "assistant", message.pop("content", None)
    if calls := _functions(calls, "A tool call"):
        for function in (call["function"] for call in calls if "arguments" in call["function"]):
            # OpenAI's format has them as JSON in a text, which a template would encode again.
            function["arguments"] = _parsed(function["arguments"] or {}, "A call's 'arguments'")
        message = {"content": "", **message, "tool_calls": calls}
    content = _text(message.get("content"), role)
    return message | {"role": _OTHER_NAMES.get(role, role), "content": content}


def _functions(value: Any, what: str) -> list[dict[str, Any]]:
    """Tools, or calls of them, in the form that templates expect: each under "function"."""
    functions = []
    for each in _parsed_list(value, what):
        if not isinstance(each, dict) or not isinstance(each.get("function", each), dict):
            raise UserError(f"{what} must hold objects, not {each!r:.60}.")
        outer = each if "function" in each else {"type": "function"}
        function = dict(each.get("function", each))
        call_id = {"id": function.pop("id")} if "id" in function else {}
        functions.append(outer | call_id | {"function": function})
    return functions


def _parsed_list(value: Any, what: str) -> list[Any]:
    value = _parsed(value or [], what)
    return value if isinstance(value, list) else [value]


def _parsed(value: Any, what: str) -> Any:
    """Tables, and some formats, keep a list or an object as JSON in a text."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except json.JSONDecodeError as error:
        raise UserError(f"{what} is not valid JSON ({error.msg}): {value!r:.60}.") from None


def _text(content: Any, speaker: str) -> str:
    if isinstance(content, str):
        return content
    with suppress(TypeError, KeyError):  # OpenAI's format has a list of parts.
        return "".join(part["text"] for part in content)
    raise UserError(f"What '{speaker}' says must be text, not {content!r:.60}.")
