"""From text and chats to tokens, and back."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import cached_property
from typing import Any

from exjax_ir.errors import FormatError, InputError, UnsupportedError

_INSTALL = 'text needs the packages tokenizers and jinja2, which the extra "generate" of exjax installs'


class Text:
    """Reads its attachments when they are first needed, so that ids need no extra."""

    def __init__(self, attachments: Mapping[str, str], special_tokens: Mapping[str, str]) -> None:
        self._attachments, self._special_tokens = attachments, special_tokens

    @property
    def has_tokenizer(self) -> bool:
        return "tokenizer.json" in self._attachments

    @property
    def has_template(self) -> bool:
        return "chat_template.jinja" in self._attachments

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        try:
            text.encode()
        except UnicodeError as error:
            raise InputError(f"the prompt is not valid Unicode: {error}") from error
        return self.tokenizer.encode(text, add_special_tokens=add_special_tokens).ids

    def encode_chat(self, messages: Sequence[Mapping[str, Any]]) -> list[int]:
        for message in messages:
            has_body = isinstance(message.get("content"), str | list) or "tool_calls" in message
            if not isinstance(message.get("role"), str) or not has_body:
                raise InputError(f'a message is like {{"role": "user", "content": "Hello"}}, not {message!r:.80}')
        template = self._template
        try:
            context = {"tools": None, "documents": None, **self._special_tokens}
            text = template.render(context, messages=messages, add_generation_prompt=True)
        except Exception as error:
            raise InputError(f"the model's chat template fails on these messages: {error}") from error
        return self.encode(text, add_special_tokens=False)

    def decode(self, tokens: Sequence[int]) -> str:
        return self.tokenizer.decode(tokens, skip_special_tokens=True)

    @cached_property
    def tokenizer(self) -> Any:
        if not self.has_tokenizer:
            raise InputError("this program has no tokenizer; give token ids, or give from_transformers a tokenizer=")
        try:
            return _read_tokenizer(self._attachments["tokenizer.json"])
        except ImportError as error:
            raise UnsupportedError(_INSTALL) from error
        except Exception as error:
            raise FormatError(f"the program's tokenizer is damaged: {error}") from error

    @cached_property
    def _template(self) -> Any:
        if not self.has_template:
            raise InputError("this model has no chat template; give the prompt as a string")
        try:
            return _environment().from_string(self._attachments["chat_template.jinja"])
        except ImportError as error:
            raise UnsupportedError(_INSTALL) from error
        except Exception as error:
            raise FormatError(f"the program's chat template is damaged: {error}") from error


def _read_tokenizer(description: str) -> Any:
    """Without padding or truncation. From version 1.0 of tokenizers on, it must be compiled before it encodes."""
    import tokenizers

    tokenizer = tokenizers.Tokenizer.from_str(description)
    if tokenizers.__version__.startswith("0."):
        tokenizer.no_padding()
        tokenizer.no_truncation()
        return tokenizer
    tokenizer.padding = tokenizer.truncation = None
    return tokenizer.compile()


def _environment() -> Any:
    """A sandbox with what transformers gives its templates."""
    from jinja2.ext import Extension, loopcontrols
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    class Generation(Extension):
        """This block marks the assistant's words for training, and shows them as they are."""

        tags = {"generation"}  # noqa: RUF012

        def parse(self, parser: Any) -> Any:
            next(parser.stream)
            return parser.parse_statements(("name:endgeneration",), drop_needle=True)

    def refuse(message: str) -> None:
        raise ValueError(message)

    sandbox = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=[Generation, loopcontrols])
    sandbox.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False, **options})
    sandbox.globals.update(raise_exception=refuse, strftime_now=lambda format: datetime.now().strftime(format))
    return sandbox
