"""The text of an answer as its tokens come: how much of it is certain, and where it stops."""

from collections.abc import Collection, Sequence

from exjax.generation.text import Text

_CUT_CHARACTER = "\N{REPLACEMENT CHARACTER}"
# What transformers' `clean_up_tokenization_spaces` takes the spaces out of, in its order.
_SPACED = (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're")
_BEFORE_LAST = "".join({character for spaced in _SPACED for character in spaced[:-1]})


class Decoder:
    """The text that tokens add to that of a `context`. Later tokens can change it only from `settled` on.

    A token's text depends on its neighbours: the first loses its space, and a character can span several. So the new
    tokens are decoded after the last ones that were settled, which takes the same time however long the text is.
    """

    def __init__(self, text: Text, context: Sequence[int]) -> None:
        self._tokenizer = text
        self._context, self.context_text = list(context), text.decode(context)
        self._open: list[int] = []
        self.text, self.settled = "", 0

    def add(self, token: int) -> None:
        decode = self._tokenizer.decode
        if self._tokenizer.name(token) is None:
            return
        self._open.append(token)
        joined = decode(self._context + self._open)
        # Bad bytes spoil a whole run of byte tokens, even the part of it that ends the context.
        added = joined[len(self.context_text) :] if joined.startswith(self.context_text) else decode(self._open)
        self.text = self.text[: self.settled] + added
        if not added.endswith(_CUT_CHARACTER) and not self._tokenizer.is_byte(token):
            self._context, self.context_text, self._open = self._open, decode(self._open), []
            self.settled = len(self.text)


class StopStrings:
    """transformers' `stop_strings`: one ends the answer if it reaches into a new token, even from the prompt."""

    def __init__(self, text: Text, prompt: Sequence[int], stops: Sequence[str]) -> None:
        self._decoder, self._stops = Decoder(text, prompt), stops
        self._prompt_end = self._decoder.context_text[-max(map(len, stops)) :]

    def ends_with(self, token: int) -> bool:
        """Takes each new token in turn."""
        first_new = len(self._prompt_end) + self._decoder.settled
        self._decoder.add(token)
        text = self._prompt_end + self._decoder.text
        return any(text.find(stop, max(first_new - len(stop) + 1, 0)) >= 0 for stop in self._stops)


class AnswerText:
    """What follows the text of a `context`, without special and end tokens, and up to the first of the `stops`.

    A stop is looked for in that text, and also in the text as the model spelled it, with its special tokens.
    """

    def __init__(
        self, text: Text, context: Sequence[int], stops: Sequence[str], end_tokens: Collection[int], cleans_up: bool
    ) -> None:
        self._tokenizer, self._stops, self._end_tokens, self._cleans_up = text, stops, end_tokens, cleans_up
        self._decoder = Decoder(text, [token for token in context if token not in text.hidden_tokens])
        self._context_end = _begun_spaced(self._decoder.context_text)
        self._hidden: list[tuple[int, str]] = []  # the place in the text, and the name, of each token left out

    def add(self, token: int) -> None:
        if token in self._tokenizer.hidden_tokens or token in self._end_tokens:
            if self._stops:
                self._hidden.append((len(self._decoder.text), self._tokenizer.name(token) or ""))
            return
        self._decoder.add(token)
        length = len(self._decoder.text)
        if self._hidden and self._hidden[-1][0] > length:  # the text shrinks when bytes become a character
            self._hidden = [(min(place, length), name) for place, name in self._hidden]

    def has_stop(self) -> bool:
        if not self._stops:
            return False
        text = self._decoder.text
        return any(stop in form for form in (self._spelled(text), self._cleaned(text)) for stop in self._stops)

    def whole(self) -> str:
        """The answer, if no token follows."""
        text = self._decoder.text
        text = self._cleaned(text[: self._place_in_text(_first_stop(self._spelled(text), self._stops))])
        return text[: _first_stop(text, self._stops)]

    def certain(self) -> str:
        """The part that `whole` will begin with, whichever tokens follow. No stop has come yet."""
        text = self._decoder.text[: self._decoder.settled]
        text = text[: self._place_in_text(_begun_stop(self._spelled(text), self._stops))]
        if self._cleans_up:
            text = self._cleaned(text[: max(len(text) - len(_begun_spaced(self._context_end + text)), 0)])
        return text[: _begun_stop(text, self._stops)]

    def _spelled(self, text: str) -> str:
        """The text, or its beginning, with the names of the hidden tokens in their places."""
        pieces, done = [], 0
        for place, name in self._hidden:
            if place > len(text):
                break
            pieces += [text[done:place], name]
            done = place
        return "".join([*pieces, text[done:]])

    def _place_in_text(self, spelled_place: int) -> int:
        for place, name in self._hidden:
            if spelled_place <= place:
                break
            spelled_place = max(spelled_place - len(name), place)
        return spelled_place

    def _cleaned(self, text: str) -> str:
        if not self._cleans_up:
            return text
        text = self._context_end + text
        for spaced in _SPACED:
            text = text.replace(spaced, spaced.strip())
        for character in self._context_end:  # of which the clean-up may have taken spaces
            text = text.removeprefix(character)
        return text


def _begun_spaced(text: str) -> str:
    """The end of the text whose clean-up depends on what follows."""
    start = text.find(" ", len(text.rstrip(_BEFORE_LAST)))
    return text[start:] if start >= 0 else ""


def _first_stop(text: str, stops: Sequence[str]) -> int:
    return min((text.index(stop) for stop in stops if stop in text), default=len(text))


def _begun_stop(text: str, stops: Sequence[str]) -> int:
    """Where the longest end of the text starts that a stop begins with."""
    sizes = (size for stop in stops for size in range(min(len(stop), len(text)) + 1) if text.endswith(stop[:size]))
    return len(text) - max(sizes, default=0)
