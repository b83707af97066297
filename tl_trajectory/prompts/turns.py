"""The turns of a conversation."""

import json
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from ..errors import TrajectoryError, listing

Turn = tuple[str, str]
Message = Mapping[str, Any] | Sequence[str]
Tool = Mapping[str, Any]
# Roles that set the scene, and so stay in front of few-shot examples.
SYSTEM_ROLES = ("system", "developer")


def as_turns(messages: Iterable[Message]) -> tuple[Turn, ...]:
    """Messages as (role, content) pairs."""
    if isinstance(messages, str | Mapping) or not isinstance(messages, Iterable):
        raise TrajectoryError(
            f"The messages are a {type(messages).__name__}. Give a list of {{'role': …, 'content': …}}."
        )
    return tuple(_as_turn(number, message) for number, message in enumerate(messages))


def _as_turn(number: int, message: Message) -> Turn:
    if isinstance(message, Mapping):
        if others := [key for key, value in message.items() if key not in ("role", "content") and value]:
            raise TrajectoryError(
                f"Message {number} has {listing(others)}, which a prompt cannot hold. Keep role and content alone."
            )
        role = message.get("role")
        content = message.get("content")
    elif isinstance(message, tuple | list) and len(message) == 2:
        role, content = message
    else:
        raise TrajectoryError(f"Message {number} is {message!r:.60}. Give {{'role': …, 'content': …}}.")
    if isinstance(content, list) and all(map(_is_text_part, content)):
        content = "".join(part["text"] for part in content)
    if not (isinstance(role, str) and role.strip() and isinstance(content, str)):
        raise TrajectoryError(f"Message {number} is {message!r:.60}. Its role and its content must both be text.")
    return role, content


def _is_text_part(part: object) -> bool:
    return isinstance(part, Mapping) and part.get("type") == "text" and isinstance(part.get("text"), str)


def as_tools(name: str, tools: Sequence[Tool]) -> tuple[Tool, ...]:
    """A copy of the tools' schemas. `name` is the prompt's."""
    if isinstance(tools, list | tuple) and all(isinstance(tool, Mapping) for tool in tools):
        with suppress(TypeError):
            return tuple(json.loads(json.dumps(tool)) for tool in tools)
    raise TrajectoryError(f"{name} has tools={tools!r:.80}. Give a list of JSON schemas, each a dictionary.")


def insert_after_system(history: Sequence[Turn], turns: Sequence[Turn]) -> tuple[Turn, ...]:
    """A history with more turns behind its system messages."""
    n_system = next((i for i, (role, _) in enumerate(history) if role not in SYSTEM_ROLES), len(history))
    return (*history[:n_system], *turns, *history[n_system:])
