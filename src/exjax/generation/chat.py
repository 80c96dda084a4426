"""A caller's messages, checked and turned into the plain data that transformers gives a template."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from exjax_ir.errors import InputError

MOST_CHARACTERS = 2**24  # in a prompt, or in a chat before and after its template
MOST_VALUES = 2**18
MOST_DEPTH = 64

# Templates and clients differ in what they call a model's reasoning. The first of these that a message has counts.
_REASONING = ("reasoning_content", "thinking", "reasoning")
_MEDIA = ("image", "audio", "video")
_MEDIA_KEYS = [form.format(medium) for medium in _MEDIA for form in ("{}", "{}s", "{}_url", "input_{}")]
_TEXT_PARTS = ("text", "input_text", "output_text", "refusal", "thinking", "reasoning")
_TOOL_PARTS = ("tool_call", "tool_use", "tool_response", "tool_result")
_TOOL_ROLES = ("tool", "tool_results", "function", "ipython", "observation")


def is_record(value: Any) -> bool:
    """Whether it has named fields, as a message does: a mapping, a dataclass or a pydantic model."""
    is_instance = not isinstance(value, type)
    has_fields = dataclasses.is_dataclass(value) or callable(getattr(value, "model_dump", None))
    return isinstance(value, Mapping) or (is_instance and has_fields)


def plain_messages(messages: Sequence[Any], control_tokens: Sequence[str]) -> list[dict[str, Any]]:
    """A field of a message that is `None` is left out. A text that spells one of `control_tokens` is refused."""
    copier, plain = _Copier(control_tokens), []
    for given in messages:
        message = copier.copy(given)
        if not isinstance(message.get("role"), str) or not ("content" in message or "tool_calls" in message):
            raise InputError(f'a message is like {{"role": "user", "content": "Hello"}}, not {message!r:.80}')
        _refuse_media_keys(message)
        _refuse_other_than_text(_fields(given).get("content"), is_data=message["role"] in _TOOL_ROLES)
        message = {key: value for key, value in message.items() if value is not None}
        if names := [name for name in _REASONING if name in message]:
            message["reasoning_content"] = message[names[0]]
            message.setdefault("thinking", message[names[0]])
        plain.append(message)
    return plain


def _fields(record: Any) -> Mapping[Any, Any]:
    if isinstance(record, Mapping):
        return record
    if dataclasses.is_dataclass(record):
        return {field.name: getattr(record, field.name) for field in dataclasses.fields(record)}
    return record.model_dump()


def _refuse_other_than_text(content: Any, is_data: bool) -> None:
    """A tool's result `is_data`: it may be any JSON, unless that calls itself an image or the like."""
    if isinstance(content, list | tuple):
        for part in content:
            _refuse_other_than_text(part, is_data)
    elif is_record(content):
        part = _fields(content)
        kind = str(part.get("type") or ("text" if "text" in part else ", ".join(map(str, part))))
        if is_data:
            if any(medium in str(part.get("type")) for medium in _MEDIA):
                raise _not_text(kind)
        elif kind in _TEXT_PARTS or kind in _TOOL_PARTS:
            _refuse_media_keys(part)
            _refuse_other_than_text(part.get("content"), is_data=kind in _TOOL_PARTS)
        else:
            raise _not_text(kind)
    elif not isinstance(content, str | int | float | np.number | np.bool_ | None):
        raise _not_text(type(content).__name__)


def _refuse_media_keys(fields: Mapping[Any, Any]) -> None:
    for key in _MEDIA_KEYS:
        value = fields.get(key)
        is_empty = value is None or (isinstance(value, list | tuple | str) and not value)
        if not is_empty:
            raise _not_text(key)


def _not_text(kind: str) -> InputError:
    return InputError(f"a message has a part that is not text ({kind:.80}), and the generator reads only text")


class _Copier:
    """Copies values as Python's own types, with any other object as its type's name, and counts them."""

    def __init__(self, control_tokens: Sequence[str]) -> None:
        self._control_tokens = control_tokens
        self._values = self._characters = 0

    def copy(self, value: Any, depth: int = 0) -> Any:
        self._values += 1
        if self._values > MOST_VALUES:
            raise InputError(f"the chat passes the limit of {MOST_VALUES:,} keys and values")
        if depth > MOST_DEPTH:
            raise InputError(f"a message holds itself, or its nesting passes the limit of {MOST_DEPTH}")
        if isinstance(value, np.generic):
            value = value.item()
        if value is None or isinstance(value, bool):
            return value
        # These calls give the value of the base type, whatever a subclass such as an enum defines.
        if isinstance(value, str):
            return self._checked(str.__str__(value))
        if isinstance(value, int):
            return int.__int__(value)
        if isinstance(value, float):
            return float.__float__(value)
        if isinstance(value, list | tuple):
            items = [self.copy(item, depth + 1) for item in value]
            return items if isinstance(value, list) else tuple(items)
        if is_record(value):
            return {self.copy(key, depth + 1): self.copy(item, depth + 1) for key, item in _fields(value).items()}
        return f"<{type(value).__name__}>"

    def _checked(self, text: str) -> str:
        self._characters += len(text)
        if self._characters > MOST_CHARACTERS:
            raise InputError(f"the chat passes the limit of {MOST_CHARACTERS:,} characters")
        for token in self._control_tokens:
            if token in text:
                raise InputError(
                    f"a message spells the control token {token!r}, which the tokenizer's sanitize_control_tokens "
                    "asks to read as plain text; exjax cannot, so remove it"
                )
        return text
