"""Find the assistant's tokens in what a chat template writes, without any marks in the template.

The template is asked twice for each answer: for the prompt, as when the model is used, and for the
conversation up to the answer's end. The difference is what the model has to write.
"""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from typing import Any

import numpy as np

from trainlib.errors import UserError
from trainlib.readers.text.completeness import check_written
from trainlib.readers.text.conversations import Conversation, Message
from trainlib.readers.text.tokenizer import encode, start_tokens

_ROLES = ("system", "user", "assistant", "tool")
_STAND_IN = "trainlib-stand-in"  # An answer that is easy to find in what the template writes.
# A template that writes today's date would make other tokens each day. This is Llama 3's default.
_TODAY = datetime(2024, 7, 26)
_ASKS_THE_DATE = re.compile(r"""strftime_now\(\s*(['"])(.*?)\1\s*\)""")


class Template:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._start: list[int] = []  # Tokens to put before a sample. A template writes its own.
        self.end_of_turn: str = tokenizer.eos_token or ""
        self._added = self.end_of_turn  # After an answer, unless the template ends it itself.
        self._surplus = ""  # What the template writes after its end-of-turn token.
        self._added_tokens = set(tokenizer.get_added_vocab().values())
        self._takes_json = False  # Whether it needs a call's arguments as JSON, and not as objects.
        if tokenizer.chat_template:
            self._find_end_of_turn()
            self._takes_json = not self._encodes_arguments()
        else:
            self._start = start_tokens(tokenizer)
        if not self.end_of_turn:
            raise UserError(
                f"{tokenizer.name_or_path} has no token that ends an answer, in its chat template "
                "or as eos_token, so the model could not learn to stop."
            )

    def _find_end_of_turn(self) -> None:
        """It is the first added token that the template writes after an answer."""
        exchange = [{"role": "user", "content": "a"}, {"role": "assistant", "content": _STAND_IN}]
        _, found, closing = self._render(exchange, None).rpartition(_STAND_IN)
        if not found:
            raise UserError("The tokenizer's chat template does not write the assistant's answers.")
        tokens = [t for t in self._tokenizer.get_added_vocab() if t.strip() and t in closing]
        if tokens:
            self.end_of_turn = min(tokens, key=lambda token: (closing.index(token), -len(token)))
            self._added, self._surplus = "", closing.partition(self.end_of_turn)[2]
        else:
            self._surplus = closing

    def _encodes_arguments(self) -> bool:
        """Other templates paste them in as they come, which fails or gives Python's notation."""
        function = {"name": "f", "arguments": {"key": _STAND_IN}}
        call = {"id": "123456789", "type": "function", "function": function}
        calling = {"role": "assistant", "content": "", "tool_calls": [call]}
        with suppress(UserError):
            text = self._render([{"role": "user", "content": "a"}, calling], None)
            return str(function["arguments"]) not in text
        return False

    def _render(self, messages: list[Message], tools: Any, *, as_prompt: bool = False) -> str:
        try:
            source = self._tokenizer.get_chat_template(tools=tools)
            text: str = self._tokenizer.apply_chat_template(
                [*map(_with_json_arguments, messages)] if self._takes_json else messages,
                tools=tools,
                add_generation_prompt=as_prompt,
                tokenize=False,
                chat_template=_ASKS_THE_DATE.sub(lambda call: repr(f"{_TODAY:{call[2]}}"), source),
            )
        except Exception as error:  # A template is a program, and may raise anything.
            raise UserError(f"The tokenizer's chat template refuses this: {error}") from None
        return text

    def samples(self, conversation: Conversation) -> Iterator[dict[str, Any]]:
        """Each has its `tokens`, their `is_target`, and as `ends` the answers' last tokens.

        Usually there is one sample. But each answer must follow the very prompt that it would be
        given, so where the template rewrites earlier turns, as to drop reasoning, another begins.
        """
        text, answers = "", list[tuple[int, int]]()
        for prompt, answer in self._exchanges(conversation):
            if not prompt.startswith(text):
                yield self._sample(text, answers)
                answers = []
            text = prompt + answer
            answers.append((len(prompt), len(text)))
        if answers:
            yield self._sample(text, answers)

    def _sample(self, text: str, answers: list[tuple[int, int]]) -> dict[str, Any]:
        def tokens_before(end: int) -> int:
            """A token that reaches from a prompt into its answer counts as the answer's."""
            before = self._start + encode(self._tokenizer, text[:end])
            while before != tokens[: len(before)]:
                before.pop()
            return len(before)

        tokens = self._start + encode(self._tokenizer, text)
        is_target, ends = np.zeros(len(tokens), bool), set()
        for begin, end in answers:  # Nothing predicts the first token.
            is_target[max(1, tokens_before(begin)) : (stop := tokens_before(end))] = True
            ends |= self._added_tokens.intersection(tokens[stop - 1 : stop])
        size = len(np.trim_zeros(is_target, "b"))  # What follows would teach nothing.
        return {"tokens": tokens[:size], "is_target": is_target[:size].tolist(), "ends": [*ends]}

    def _exchanges(self, conversation: Conversation) -> Iterator[tuple[str, str]]:
        messages = conversation["messages"]
        if not self._tokenizer.chat_template:
            if not conversation["is_pair"]:
                raise UserError(
                    f"The tokenizer {self._tokenizer.name_or_path} has no chat template, which "
                    "messages need. Use a chat model's, or rows of 'prompt' and 'completion'."
                )
            yield messages[0]["content"], messages[1]["content"] + self.end_of_turn
            return
        self._check_roles(messages)
        tools, checked = conversation["tools"], 0
        # An assistant that speaks first has no prompt to answer.
        for index in range(max(1, conversation["given"]), len(messages)):
            if messages[index]["role"] == "assistant" and messages[index].get("weight") != 0:
                prompt, answer = self._exchange(messages[: index + 1], tools)
                check_written(messages[checked:index], tools, prompt, messages[index], answer)
                checked = index + 1
                yield prompt, answer.removesuffix(self._surplus) + self._added

    def _check_roles(self, messages: list[Message]) -> None:
        """Many templates write any role, so a misspelt answer would not be trained on."""
        source = str(self._tokenizer.chat_template).replace('"', "'")
        for message in messages:
            if (role := message["role"]) not in _ROLES and f"'{role}'" not in source:
                raise UserError(
                    f"The chat template does not know the role '{role}'. The usual roles are: "
                    f"{', '.join(_ROLES)}."
                )

    def _exchange(self, messages: list[Message], tools: Any) -> tuple[str, str]:
        """The prompt of the last message, and all that the template writes of that message."""
        prompt = self._render(messages[:-1], tools, as_prompt=True)
        whole = self._render(messages, tools)
        if whole.startswith(prompt):
            return prompt, whole[len(prompt) :]
        stand_in = {"role": "assistant", "content": _STAND_IN}
        before = self._render([*messages[:-1], stand_in], tools).rpartition(_STAND_IN)[0]
        if not prompt.endswith(" "):  # The model writes that space, and none before a call.
            before = before.rstrip(" ")
        if not before or not whole.startswith(before):
            raise UserError(
                "The assistant's tokens cannot be found, since what the chat template writes "
                "before an answer depends on the answer."
            )
        # A prompt may open a part that finished turns lack, such as <think>. Any other difference
        # is in the earlier turns, such as a system message that only the last question gets.
        return before if prompt.startswith(before) else prompt, whole[len(before) :]


def _with_json_arguments(message: Message) -> Message:
    def as_json(call: dict[str, Any]) -> dict[str, Any]:
        arguments = json.dumps(call["function"].get("arguments", {}), ensure_ascii=False)
        return call | {"function": call["function"] | {"arguments": arguments}}

    calls = [as_json(call) for call in message.get("tool_calls", ())]
    return message | {"tool_calls": calls} if calls else message
