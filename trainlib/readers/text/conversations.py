"""Recognise a row that is a conversation, and check it."""

from typing import Any, TypedDict

from trainlib.errors import UserError

Message = dict[str, Any]


class Conversation(TypedDict):
    messages: list[Message]
    given: int  # The first messages, which are the prompt even where they are the assistant's.
    tools: list[Any] | None
    is_pair: bool  # Whether it is one prompt and one completion, which need no chat template.


def conversation_in(row: Any, column: str, where: str) -> Conversation | None:
    """None for any other row. A text under `column` makes it a document, whatever else it has."""
    if not isinstance(row, dict):
        return None
    found = {key: row[key] for key in chat_columns(column) if row.get(key) is not None}
    if isinstance(text := found.get(column), str):
        if column == "messages" and text.startswith("[{"):
            raise UserError(f"{where}: 'messages' is a list inside a text. Save it as JSON Lines.")
        return None
    prompt: list[Message] = []
    if isinstance(found.get(column), list):
        rest = _messages(found[column], where)
    elif "messages" in found:
        rest = _messages(found["messages"], where)
    elif "prompt" in found and "completion" in found:
        prompt = _messages(found["prompt"], where, "user")
        rest = _messages(found["completion"], where, "assistant")
    else:
        return None
    if row.get("system") and not any(message["role"] == "system" for message in prompt + rest):
        prompt = _messages(row["system"], where, "system") + prompt
    if not isinstance(tools := row.get("tools") or None, list | None):
        raise UserError(f"{where}: 'tools' must be a list of objects.")
    is_pair = isinstance(found.get("prompt"), str) and (len(prompt), len(rest)) == (1, 1)
    return {"messages": prompt + rest, "given": len(prompt), "tools": tools, "is_pair": is_pair}


def chat_columns(column: str) -> list[str]:
    """The columns that are looked for. One that the user has named does not give way to others."""
    if column in ("text", "messages"):
        return [column, "messages", "prompt", "completion"]
    return [column]


def _messages(value: Any, where: str, speaker: str | None = None) -> list[Message]:
    """With a `speaker`, the value may also be the content of one message."""
    if not isinstance(value, list):
        if not speaker:
            raise UserError(f"{where}: 'messages' must be a list, not {value!r:.60}.")
        value = [{"role": speaker, "content": value}]
    messages = []
    for message in value:
        if not isinstance(message, dict) or not isinstance(message.get("role"), str):
            raise UserError(
                f"{where}: each message needs a 'role' and a 'content', unlike {message!r:.100}."
            )
        # A table that is exported as JSON has null for each key that only other messages have.
        present = {key: item for key, item in message.items() if item is not None}
        role = message["role"].strip().lower()
        messages.append(present | {"role": role, "content": _content(present, where)})
    return messages


def _content(message: Message, where: str) -> str:
    content = message.get("content", "" if "tool_calls" in message else None)
    if isinstance(content, str):
        return content
    if isinstance(content, list):
        texts = [part.get("text") if isinstance(part, dict) else None for part in content]
        if all(isinstance(text, str) for text in texts):
            return "".join(map(str, texts))
    raise UserError(f"{where}: what '{message['role']}' says must be text, not {content!r:.60}.")
