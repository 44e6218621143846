"""Find the assistant's tokens in what a chat template writes, without any marks in the template.

The template is asked twice for each answer: for the prompt, as when the model is used, and for the
conversation up to the answer's end. The difference is what the model has to write.
"""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from datetime import datetime
from itertools import accumulate, pairwise
from typing import Any

from trainlib.errors import UserError
from trainlib.readers.text.cache import Row
from trainlib.readers.text.completeness import check_written
from trainlib.readers.text.conversations import Conversation, Message
from trainlib.readers.text.tokenizer import encode, start_tokens

Exchange = tuple[str, str]  # A prompt and its answer.

PADDING = -100  # As a label. cross_entropy leaves it out.
_ROLES = ("system", "user", "assistant", "tool")
_STAND_IN = "trainlib-stand-in"  # An answer that is easy to find in what the template writes.
# A template that writes today's date would make other tokens each day. This is Llama 3's default.
_TODAY = datetime(2024, 7, 26)
_ASKS_THE_DATE = re.compile(r"""strftime_now\(\s*(['"])(.*?)\1\s*\)""")


class Template:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._source = str(tokenizer.chat_template or "").replace('"', "'")
        self._start: list[int] = []  # Tokens to put before a sample. A template writes its own.
        self.end_of_turn: str = tokenizer.eos_token or ""
        self._added = self.end_of_turn  # After an answer, unless the template ends it itself.
        self._added_tokens = set(tokenizer.added_tokens_decoder)
        if self._source:
            self._find_end_of_turn()
        else:
            self._start = start_tokens(tokenizer)
        self._takes_json = self._needs_json_arguments()
        if not self.end_of_turn:
            raise UserError(
                "data.tokenizer has no token that ends an answer, in its chat template or as "
                "eos_token, so the model could not learn to stop."
            )

    def _find_end_of_turn(self) -> None:
        """It is the first added token that the template writes after an answer."""
        exchange = [{"role": "user", "content": "a"}, {"role": "assistant", "content": _STAND_IN}]
        _, found, closing = self._render(exchange, None).rpartition(_STAND_IN)
        if not found:
            raise UserError("The tokenizer's chat template does not write the assistant's answers.")
        tokens = [t for t in self._tokenizer.get_added_vocab() if t.strip() and t in closing]
        self._surplus = closing  # What the template writes after its end-of-turn token.
        if tokens:
            self.end_of_turn = min(tokens, key=lambda token: (closing.index(token), -len(token)))
            self._added = ""
            self._surplus = closing.partition(self.end_of_turn)[2]

    def _needs_json_arguments(self) -> bool:
        """Some templates paste a call's arguments in, which fails or gives Python's notation."""
        function = {"name": "f", "arguments": {"key": _STAND_IN}}
        call = {"id": "123456789", "type": "function", "function": function}
        calling = {"role": "assistant", "content": "", "tool_calls": [call]}
        with suppress(UserError):
            text = self._render([{"role": "user", "content": "a"}, calling], None)
            return str(function["arguments"]) in text
        return True

    def _render(self, messages: list[Message], tools: Any, *, as_prompt: bool = False) -> str:
        try:
            source = self._tokenizer.get_chat_template(tools=tools)
            text: str = self._tokenizer.apply_chat_template(
                messages,
                tools=tools,
                add_generation_prompt=as_prompt,
                tokenize=False,
                chat_template=_ASKS_THE_DATE.sub(lambda call: repr(f"{_TODAY:{call[2]}}"), source),
            )
        except Exception as error:  # A template is a program, and may raise anything.
            raise UserError(f"The tokenizer's chat template refuses this: {error}") from None
        return text

    def samples(self, conversation: Conversation, length: int) -> Iterator[Row]:
        """Yield samples, each with its `tokens`, their `labels`, and the answers' `ends`.

        Usually there is one. But each answer must follow the very prompt that it would be given,
        so where the template rewrites earlier turns, as to drop reasoning, another begins.
        A conversation that is far longer than `length` gives only its estimated `size`.
        """
        messages = conversation["messages"]
        answers = conversation["answers"]
        tools = conversation["tools"]
        if not (self._source or conversation["is_pair"]):
            raise UserError(
                "data.tokenizer has no chat template, which messages need. Use a chat model's, or "
                "rows of 'prompt' and 'completion'."
            )
        for message in messages:
            self._prepare(message)
        if not answers:
            return

        last = self._exchange(messages[: answers[-1] + 1], tools)
        whole = "".join(last)
        if len(whole) > 8 * length:  # Ordinary text has 3 to 5 characters in a token.
            # A tokenizer takes over a hundred bytes for each character, so it gets only a part.
            part = whole[: 2**18 + 8 * length]
            size = len(self._start + encode(self._tokenizer, part))
            if size > length + 1:
                yield {"size": size * len(whole) // len(part)}
                return

        sample: Row = {}
        text = ""
        checked = 0
        exchanges = self._exchanges(messages, tools, answers, last)
        for index, (prompt, answer) in zip(answers, exchanges, strict=True):
            check_written(messages[checked:index], tools, prompt, messages[index], answer)
            checked = index + 1
            if text and prompt.startswith(text):
                # No token reaches across the end of a turn, so each turn is tokenized alone. It
                # follows that end here too, since many tokenizers mark the start of a text.
                given, targets = self._encode(self.end_of_turn + prompt.removeprefix(text), answer)
                del given[0]
            else:
                if text:
                    yield sample
                sample = defaultdict(list)
                given, targets = self._encode(prompt, answer)
            sample["tokens"] += given + targets
            sample["labels"] += [PADDING] * len(given) + targets
            sample["ends"] += self._added_tokens.intersection(targets[-1:])
            text = prompt + answer
        yield sample

    def _encode(self, prompt: str, answer: str) -> tuple[list[int], list[int]]:
        """Return the tokens of each. One that reaches into the answer counts as the answer's."""
        given, tokens = encode(self._tokenizer, [prompt, prompt + answer])
        while given != tokens[: len(given)]:
            given.pop()
        if not self._start + given:  # Nothing predicts the first token.
            given = tokens[:1]
        return self._start + given, tokens[len(given) :]

    def _exchanges(
        self, messages: list[Message], tools: Any, answers: list[int], last: Exchange
    ) -> Iterable[Exchange]:
        """Return the prompt and the text of each of the `answers`, in linear time if possible.

        Each turn is rendered with only the first prompt and the answer before it. What these turns
        add must make up the `last` prompt. If it does not, each gets all the messages before it.
        """
        if len(answers) == 1:
            return [last]
        with suppress(UserError):
            additions: list[str] = []
            texts = []
            first = answers[0]
            for previous, index in pairwise([first, *answers]):
                recent = messages[:first] + messages[previous : index + 1]
                prompt, answer = self._exchange(recent, tools)
                additions.append(prompt.removeprefix(additions[0]) if additions else prompt)
                texts.append(answer)
            if ("".join(additions), answer) == last:
                return zip(accumulate(additions), texts, strict=True)
        return (self._exchange(messages[: index + 1], tools) for index in answers)

    def _prepare(self, message: Message) -> None:
        """Check a message's role, and give its calls the form that the template needs."""
        role = message["role"]
        # Many templates write any role, so a misspelt answer would not be trained on.
        if role not in _ROLES and f"'{role}'" not in self._source:
            raise UserError(
                f"The chat template does not know the role '{role}'. The usual roles are: "
                "system, user, assistant, tool."
            )
        if self._takes_json:
            for call in message.get("tool_calls", ()):
                arguments = call["function"].get("arguments", {})
                call["function"]["arguments"] = json.dumps(arguments, ensure_ascii=False)

    def _exchange(self, messages: list[Message], tools: Any) -> Exchange:
        """Return the prompt of the last message, and that message up to the token that ends it."""
        if not self._source:
            return messages[0]["content"], messages[1]["content"] + self.end_of_turn
        prompt = self._render(messages[:-1], tools, as_prompt=True)
        whole = self._render(messages, tools).removesuffix(self._surplus) + self._added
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
