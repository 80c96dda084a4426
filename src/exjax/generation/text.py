"""From text and chats to tokens, and back."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

from exjax.generation.chat import MOST_CHARACTERS, plain_messages
from exjax.generation.settings import Settings
from exjax.generation.template import Template
from exjax_ir.errors import FormatError, InputError, UnsupportedError

# Encoding takes about 170 bytes for each character, so a long text's tokens are first counted a part at a time.
_PART_CHARACTERS = 2**16
# A cut can split one token into many, so those this near to either end of a part do not count.
_EDGE_CHARACTERS = 512
_BYTE_TOKEN = re.compile(r"<0x[0-9A-Fa-f]{2}>")


class Text:
    """Reads its attachments when they are first needed, so that ids need no extra."""

    def __init__(self, attachments: Mapping[str, str], settings: Settings) -> None:
        self._description, self._settings = attachments.get("tokenizer.json"), settings
        self._template = Template(attachments["chat_template.jinja"]) if "chat_template.jinja" in attachments else None

    @property
    def has_tokenizer(self) -> bool:
        return self._description is not None

    @property
    def has_template(self) -> bool:
        return self._template is not None

    def render(self, messages: Sequence[Any]) -> str:
        """The text of a chat, up to where the assistant's reply begins."""
        chat = plain_messages(messages, self._settings.control_tokens)
        if self._template is None:
            raise InputError("this model has no chat template; give the prompt as a string")
        variables = {"tools": None, "documents": None, **self._settings.special_tokens}
        return self._template.render({**variables, "messages": chat, "add_generation_prompt": True})

    def is_surely_longer(self, text: str, count: int) -> bool:
        """Whether it has over `count` tokens, as far as can be told in little memory.

        Its length alone does not tell: some tokenizers make one token of any run of spaces or unknown characters.
        """
        if len(text) <= _PART_CHARACTERS:
            return False
        if len(text) > MOST_CHARACTERS:
            raise InputError(f"the prompt passes the limit of {MOST_CHARACTERS:,} characters")
        for token in self._reader.added_tokens.values():  # some swallow the spaces beside them, however many
            if token.lstrip and token.content in text:
                text = token.content.join(map(str.rstrip, text.split(token.content)))
            if token.rstrip and token.content in text:
                text = token.content.join(map(str.lstrip, text.split(token.content)))
        least = 0
        for start in range(0, len(text), _PART_CHARACTERS):
            part = text[start : start + _PART_CHARACTERS]
            pieces = part, part[:_EDGE_CHARACTERS], part[-_EDGE_CHARACTERS:]
            in_part, at_start, at_end = (len(self.encode(piece, add_special_tokens=False)) for piece in pieces)
            least += max(in_part - at_start - at_end, 0)
            if least > count:
                return True
        return False

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        encode = self._reader.encode
        try:
            text.encode()
            return encode(text, add_special_tokens=add_special_tokens).ids
        except UnicodeError as error:
            raise InputError(f"the prompt is not valid Unicode: {error}") from error
        except Exception as error:  # tokenizers has no class for its errors
            raise InputError(f"the model's tokenizer fails on the prompt: {error}") from error

    def decode(self, tokens: Sequence[int]) -> str:
        """With special tokens spelled out, and no clean-up of spaces."""
        return self._reader.tokenizer.decode(tokens, skip_special_tokens=False)

    def name(self, token: int) -> str | None:
        """A model can have more tokens than its tokenizer has names for."""
        return self._reader.tokenizer.id_to_token(token)

    def is_byte(self, token: int) -> bool:
        """Whether it is one of the tokens such as <0xE2>, with which SentencePiece spells what it has no piece for."""
        return bool(_BYTE_TOKEN.fullmatch(self.name(token) or ""))

    @cached_property
    def hidden_tokens(self) -> frozenset[int]:
        """Those that an answer's text leaves out."""
        special = [number for number, token in self._reader.added_tokens.items() if token.special]
        return frozenset([*special, *self._settings.timestamps])

    @cached_property
    def _reader(self) -> _Reader:
        if self._description is None:
            raise InputError("this program has no tokenizer; give token ids, or give from_transformers a tokenizer=")
        try:
            return _read_tokenizer(self._description, self._settings.splits_special_tokens)
        except ImportError as error:
            needs = 'text needs the package tokenizers, which the extra "generate" of exjax installs'
            raise UnsupportedError(needs) from error
        except Exception as error:
            raise FormatError(f"the program's tokenizer is damaged: {error}") from error


class _Reader(NamedTuple):
    """A tokenizer, and those of its parts that differ between the versions of tokenizers."""

    tokenizer: Any
    encode: Callable[..., Any]
    added_tokens: dict[int, Any]


def _read_tokenizer(description: str, splits_special_tokens: bool) -> _Reader:
    """Without padding or truncation. From version 1.0 of tokenizers on, it must be compiled before it encodes."""
    import tokenizers

    tokenizer: Any = tokenizers.Tokenizer.from_str(description)
    if tokenizers.__version__.startswith("0."):
        tokenizer.no_padding()
        tokenizer.no_truncation()
        tokenizer.encode_special_tokens = splits_special_tokens
        return _Reader(tokenizer, tokenizer.encode, tokenizer.get_added_tokens_decoder())
    compiled = tokenizer.compile()
    encode = partial(compiled.encode, padding=None, truncation=None, encode_special_tokens=splits_special_tokens)
    return _Reader(compiled, encode, compiled.added_tokens)
