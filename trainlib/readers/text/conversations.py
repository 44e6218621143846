"""Recognise a row that is a conversation, in any of the usual layouts, and check it."""

import json
from typing import Any, TypedDict

from trainlib.errors import UserError

Message = dict[str, Any]
LAYOUTS = "'messages', 'prompt' and 'completion', 'conversations', or 'instruction' and 'output'"
_KEYS = ("messages", "prompt", "completion", "conversations", "instruction", "input", "output")
_OTHER_NAMES = {
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "model"), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response"), "tool"),
}


class Conversation(TypedDict):
    messages: list[Message]
    given: int  # The first messages, which are the prompt even where they are the assistant's.
    tools: list[Any] | None
    is_pair: bool  # Whether it is one prompt and one completion, which need no chat template.


def conversation_in(row: Any, column: str) -> Conversation | None:
    """None for any other row. A text under `column` makes it a document, whatever else it has."""
    if not isinstance(row, dict):
        return None
    found = {key: row[key] for key in chat_columns(column) if row.get(key) is not None}
    for key in found.keys() & {"messages", "conversations"}:
        if isinstance(found[key], str) and found[key].lstrip("[ \n").startswith("{"):
            found[key] = _parsed(found[key], f"'{key}'")
    if not isinstance(found.get(column, []), list):
        return None
    if not (layout := _read_layout(row, found, column)):
        return None
    prompt, rest, has_texts = layout
    if row.get("system") and not any(message["role"] == "system" for message in prompt + rest):
        prompt = _messages(row["system"], "system") + prompt
    return {
        "messages": prompt + rest,
        "given": len(prompt),
        "tools": _tools(row),
        "is_pair": has_texts and len(prompt + rest) == 2,
    }


def chat_columns(column: str) -> list[str]:
    """The columns that are looked for. One that the user has named does not give way to others."""
    return [column, *_KEYS, "system"] if column in ("text", "messages") else [column]


def _read_layout(
    row: dict[str, Any], found: dict[str, Any], column: str
) -> tuple[list[Message], list[Message], bool] | None:
    """The prompt's messages, the others, and whether the row gives them as bare texts."""
    if column in found or "messages" in found:
        return [], _messages(found.get(column, found.get("messages"))), False
    if "prompt" in found and "completion" in found:
        prompt, rest = (
            _messages(found["prompt"], "user"),
            _messages(found["completion"], "assistant"),
        )
        return prompt, rest, isinstance(found["prompt"], str)
    if "conversations" in found:  # ShareGPT
        return [], _messages(found["conversations"]), False
    if "instruction" in found and "output" in found:  # Alpaca
        parts = (_text(found.get(key, ""), key) for key in ("instruction", "input"))
        history = _parsed(row.get("history") or [], "'history'")
        pairs = [
            *(history if isinstance(history, list) else [history]),
            ["\n\n".join(filter(None, parts)), found["output"]],
        ]
        if not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
            raise UserError("'history' must be a list of pairs of a question and its answer.")
        turns = [_messages(asked, "user") + _messages(said, "assistant") for asked, said in pairs]
        return [], [message for turn in turns for message in turn], True
    return None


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
        message["role"], message["content"] = message.pop("from", None), message.pop("value", None)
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


def _tools(row: dict[str, Any]) -> list[Any] | None:
    return _functions(row.get("tools") or row.get("functions"), "'tools'") or None


def _functions(value: Any, what: str) -> list[dict[str, Any]]:
    """Tools, or calls of them, in the form that templates expect: each under "function"."""
    value = _parsed(value or [], what)
    functions = []
    for each in value if isinstance(value, list) else [value]:
        if not isinstance(each, dict) or not isinstance(each.get("function", each), dict):
            raise UserError(f"{what} must hold objects, not {each!r:.60}.")
        outer = each if "function" in each else {"type": "function"}
        function = dict(each.get("function", each))
        call_id = {"id": function.pop("id")} if "id" in function else {}
        functions.append(outer | call_id | {"function": function})
    return functions


def _parsed(value: Any, what: str) -> Any:
    """Tables, and some formats, keep a list or an object as JSON in a text."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except json.JSONDecodeError as error:
        raise UserError(f"{what} is not valid JSON ({error.msg}): {value!r:.60}.") from None


def _text(content: Any, speaker: str) -> str:
    if isinstance(content, str):
        return content
    if isinstance(content, list):
        texts = [part.get("text") if isinstance(part, dict) else None for part in content]
        if all(isinstance(text, str) for text in texts):
            return "".join(map(str, texts))
    raise UserError(f"What '{speaker}' says must be text, not {content!r:.60}.")
