"""Rendering a conversation with a tokenizer's chat template, and finding the assistant's words in the result."""

import datetime
import json
import logging
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, NoReturn

from jinja2 import TemplateError, ext, nodes
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from moe.data.chat.conversations import Message
from moe.data.reading.records import FIX, Unusable, checked_text
from moe.data.tokenizer import Tokenizer
from moe.errors import UserError, require

log = logging.getLogger(__name__)

# Put round a message's content to see where the template prints it. U+FDD0 is reserved for a program's own use.
_MARK = re.compile("\ufdd0([<>]\\d+)\ufdd0")


class Rendered(NamedTuple):
    text: str
    spans: list[tuple[int, int]]  # in characters: each of the assistant's messages with its end-of-turn token


class ChatTemplate:
    """It renders as transformers does, but in Jinja's sandbox alone, and on a fixed day."""

    def __init__(self, tokenizer: Tokenizer, called: str, date: str) -> None:
        source = tokenizer.chat_template
        require(
            source,
            f"{called} has no chat template, which a chat needs. Choose an instruction-tuned model's, such as "
            "HuggingFaceTB/SmolLM2-135M-Instruct, or put a chat_template.jinja beside your tokenizer.json.",
        )
        self._called = called
        self.facts = [source, dict(tokenizer.named_tokens), date]  # all that its text depends on
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, ext.loopcontrols]
        )
        environment.filters["tojson"] = lambda value, ensure_ascii=False, **options: json.dumps(
            value, ensure_ascii=ensure_ascii, **options
        )
        given = {"raise_exception": _refuse, "strftime_now": datetime.datetime.fromisoformat(date).strftime}
        try:
            self._template = environment.from_string(str(source), {**given, **tokenizer.named_tokens})
            self.ends = ends = self._ends_of_turn(tokenizer.added_tokens)
        except (TemplateError, Unusable) as error:
            raise UserError(f"Cannot use the chat template of {called}: {error}") from error
        if not ends:
            log.warning(
                f"The chat template of {called} ends the assistant's turn with none of the tokenizer's added tokens, "
                "so no end of a turn counts in the loss, and the model will not learn to stop."
            )
        self._end = re.compile(rf"\s*(?:{'|'.join(map(re.escape, sorted(ends))) or '(?!)'})")

    def render(self, conversation: dict[str, Any]) -> Rendered:
        messages = conversation["messages"]
        text = checked_text(self._text(conversation), "conversation")
        self._require_printed(conversation, text)
        marked = self._text(conversation | {"messages": [_marked(each, at) for at, each in enumerate(messages)]})
        parts, places, length = _MARK.split(marked), {}, 0
        if "".join(parts[::2]) == text:  # or the marks have changed what the template does
            for before, mark in zip(parts[::2], parts[1::2], strict=False):
                places[mark] = length = length + len(before)
        return Rendered(text, list(self._spans(conversation, text, places)))

    def prompt(self, messages: list[Message]) -> str:
        """The text that the assistant's next message follows."""
        try:
            return self._template.render(messages=messages, tools=None, documents=None, add_generation_prompt=True)
        except Exception as error:  # a template is a program, and may raise anything
            raise UserError(f"The chat template of {self._called} refuses these messages: {error}") from error

    def _require_printed(self, conversation: dict[str, Any], text: str) -> None:
        """Many templates pass over tool calls, and over roles that they do not know."""
        messages = conversation["messages"]
        for at, message in enumerate(messages):
            if message.get("tool_calls"):
                what, changed = "tool call", {key: value for key, value in message.items() if key != "tool_calls"}
            elif message["role"] not in ("user", "assistant"):
                what, changed = f"{message['role']} text", message | {"content": f"{message['content']}?"}
            else:
                continue
            if self._text(conversation | {"messages": [*messages[:at], changed, *messages[at + 1 :]]}) == text:
                raise Unusable(f"the chat template does not print the {what} of message {at + 1}. {FIX}")

    def _spans(self, conversation: dict[str, Any], text: str, places: dict[str, int]) -> Iterator[tuple[int, int]]:
        for at, message in enumerate(conversation["messages"]):
            if message["role"] != "assistant" or message.get("weight") == 0:
                continue
            start, end, content = places.get(f"<{at}"), places.get(f">{at}"), message["content"]
            thought = str(message.get("reasoning_content") or message.get("thinking") or "").strip()
            if start is None or end is None or message.get("tool_calls") or (thought and thought in text):
                yield self._span_after_prompt(conversation, at, text)
                continue
            blank = content[: len(content) - len(content.lstrip())]
            start -= len(blank) if text.startswith(content, start - len(blank)) else 0  # unless it was trimmed
            closing = self._end.match(text, end)
            yield start, closing.end() if closing else end

    def _span_after_prompt(self, conversation: dict[str, Any], at: int, text: str) -> tuple[int, int]:
        """For a message that the template rewrites, such as a tool call: all that the model would have to generate."""
        prompt = self._text(conversation | {"messages": conversation["messages"][:at]}, prompting=True)
        if not text.startswith(prompt) or not (closing := self._end.search(text, len(prompt))):
            raise Unusable(f"cannot tell where the chat template puts message {at + 1}. {FIX}")
        return len(prompt), closing.end()

    def _ends_of_turn(self, tokens: Sequence[str]) -> set[str]:
        """The added tokens that follow the assistant's words, within a conversation and at its end."""
        turns = [{"role": "user", "content": "?"}, {"role": "assistant", "content": "\ufdd0"}]
        _, *tails = self._text({"messages": 2 * turns, "tools": None, "documents": None}).split("\ufdd0")
        if not tails:
            raise Unusable("it does not print the assistant's messages. Choose another tokenizer.")
        found = ([token for token in tokens if token.strip() and tail.lstrip().startswith(token)] for tail in tails)
        return {max(each, key=len) for each in found if each}

    def _text(self, conversation: dict[str, Any], prompting: bool = False) -> str:
        try:
            return self._template.render(conversation, add_generation_prompt=prompting)
        except Exception as error:  # a template is a program, and may raise anything
            raise Unusable(f"the chat template fails with {repr(str(error))[:300]}. {FIX}") from error


class _Generation(ext.Extension):
    """transformers' `{% generation %}` block, which prints what it holds."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _marked(message: Message, at: int) -> Message:
    """The marks go inside the blanks at either end, which a template may trim."""
    content = message["content"]
    if message["role"] != "assistant" or not (words := content.strip()):
        return message
    return message | {"content": content.replace(words, f"\ufdd0<{at}\ufdd0{words}\ufdd0>{at}\ufdd0", 1)}


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)
