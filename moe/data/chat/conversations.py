"""A record's conversation, in whichever of the usual shapes it was saved."""

import contextlib
import json
import re
from typing import Any

from moe.data.reading.records import FIX, Unusable, checked_text

COLUMNS = ("messages", "conversations", "prompt", "completion", "system", "tools", "documents")
EXAMPLE = '{"messages": [{"role": "user", "content": "..."}, {"role": "assistant", "content": "..."}]}'

_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool", "ipython", "function")},
    **dict.fromkeys(("gpt", "chatgpt", "bard", "bing", "model"), "assistant"),
    "human": "user",
    "observation": "tool",
}
_MESSAGES_AS_TEXT = re.compile(r'\s*\[\s*\{(?=.*"role"\s*:)(?=.*"content"\s*:)', re.DOTALL)

Message = dict[str, Any]


def read_conversation(record: dict[str, Any]) -> dict[str, Any]:
    """What a chat template is given: `messages`, each with a `role` and a `content`, and `tools` and `documents`."""
    record = _without_nulls(record)
    if name := next((name for name in ("messages", "conversations") if name in record), None):
        turns = _listed(record[name], name)
    elif "prompt" in record and "completion" in record:
        turns = _turns(record["prompt"], "user") + _turns(record["completion"], "assistant")
    else:
        raise Unusable(
            "no conversation. A chat has 'messages', 'conversations', or 'prompt' and 'completion', "
            f"and this record has {str(list(record))[:200]}. {FIX} If the file is text, set its format to text."
        )
    messages = [_message(turn, number) for number, turn in enumerate(turns, 1)]
    if not any(message["role"] == "assistant" for message in messages):
        raise Unusable(f"no message is the assistant's, so there is nothing to learn. {FIX}")
    if record.get("system") and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": checked_text(record["system"], "system")})
    extras = {name: _listed(record[name], name) if record.get(name) else None for name in ("tools", "documents")}
    return {"messages": messages, **extras}


def _without_nulls(value: Any) -> Any:
    """A table gives each record the fields of all the others, as nulls."""
    if isinstance(value, dict):
        return {name: _without_nulls(each) for name, each in value.items() if each is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def _listed(value: Any, field: str) -> list[Any]:
    """Tables often hold a list as JSON text."""
    try:
        listed = _without_nulls(json.loads(value)) if isinstance(value, str | bytes) else value
    except ValueError:
        listed = None
    if not isinstance(listed, list):
        raise Unusable(f"{field!r} is {repr(value)[:60]}, not a list. {FIX}")
    return listed


def _turns(value: Any, role: str) -> list[Any]:
    if isinstance(value, str) and _MESSAGES_AS_TEXT.match(value):
        with contextlib.suppress(ValueError):
            value = _without_nulls(json.loads(value))
    return value if isinstance(value, list) else [{"role": role, "content": value}]


def _message(turn: Any, number: int) -> Message:
    if not isinstance(turn, dict):
        raise Unusable(f"message {number} is {repr(turn)[:60]}, not an object with a role and a content. {FIX}")
    speaker = turn.get("role", turn.get("from"))
    if (role := _ROLES.get(str(speaker).strip().lower())) is None:
        raise Unusable(f"message {number} has the role {repr(speaker)[:60]}. Use system, user, assistant or tool.")
    content = turn.get("content", turn.get("value", "" if turn.get("tool_calls") else None))
    parts = content if isinstance(content, list) else [content]
    texts = (part.get("text", part) if isinstance(part, dict) else part for part in parts)
    content = "".join(checked_text(text, f"content of message {number}") for text in texts)
    others = {name: value for name, value in turn.items() if name not in ("from", "value") and value != []}
    return others | {"role": role, "content": content}
