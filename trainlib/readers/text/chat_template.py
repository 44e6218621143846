"""Find the assistant's tokens in what a chat template writes, without any marks in the template.

The template is asked twice for each answer: for the prompt, as when the model is used, and for the
conversation up to the answer's end. The difference is what the model has to write.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from trainlib.errors import UserError
from trainlib.readers.text.conversations import Conversation, Message
from trainlib.readers.text.tokenizer import encode, start_tokens

_ROLES = ("system", "user", "assistant", "tool")
_STAND_IN = "trainlib-stand-in"  # An answer that is easy to find in what the template writes.


class Template:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._start: list[int] = []  # Tokens to put before a sample. A template writes its own.
        self.end_of_turn: str = tokenizer.eos_token or ""
        self._added = self.end_of_turn  # After an answer, unless the template ends it itself.
        self._surplus = ""  # What the template writes after its end-of-turn token.
        if tokenizer.chat_template:
            self._find_end_of_turn()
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

    def _render(self, messages: list[Message], tools: Any, *, as_prompt: bool = False) -> str:
        try:
            text: str = self._tokenizer.apply_chat_template(
                messages, tools=tools, add_generation_prompt=as_prompt, tokenize=False
            )
        except Exception as error:  # A template is a program, and may raise anything.
            raise UserError(f"The tokenizer's chat template refuses this: {error}") from None
        return text

    def samples(self, conversation: Conversation) -> Iterator[tuple[list[int], list[bool]]]:
        """The tokens, and which of them are the assistant's.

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

    def _sample(self, text: str, answers: list[tuple[int, int]]) -> tuple[list[int], list[bool]]:
        def tokens_before(end: int) -> int:
            """A token that reaches from a prompt into its answer counts as the answer's."""
            before = self._start + encode(self._tokenizer, text[:end])
            while before != tokens[: len(before)]:
                before.pop()
            return len(before)

        tokens = self._start + encode(self._tokenizer, text)
        is_target = np.zeros(len(tokens), bool)
        for begin, end in answers:  # Nothing predicts the first token.
            is_target[max(1, tokens_before(begin)) : tokens_before(end)] = True
        size = len(np.trim_zeros(is_target, "b"))  # What follows would teach nothing.
        return tokens[:size], is_target[:size].tolist()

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
        # An assistant that speaks first has no prompt to answer.
        for index in range(max(1, conversation["given"]), len(messages)):
            if messages[index]["role"] == "assistant":
                prompt, answer = self._exchange(messages[: index + 1], conversation["tools"])
                yield prompt, answer.removesuffix(self._surplus) + self._added

    def _check_roles(self, messages: list[Message]) -> None:
        """Many templates leave out a message whose role they do not know, without a word."""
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
        if not before or not whole.startswith(before):
            raise UserError(
                "The assistant's tokens cannot be found, since what the chat template writes "
                "before an answer depends on the answer."
            )
        # A prompt may open a part that finished turns lack, such as <think>. Any other difference
        # is in the earlier turns, such as a system message that only the last question gets.
        return before if prompt.startswith(before) else prompt, whole[len(before) :]
