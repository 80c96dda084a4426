"""A file's tokenizer: transformers' conversion of it, with what that leaves out and llama.cpp applies."""

import json
from collections.abc import Mapping
from typing import Any

import transformers
from gguf import TokenType
from tokenizers import Regex, Tokenizer, normalizers, pre_tokenizers
from transformers.integrations.gguf import convert_gguf_tokenizer, get_gguf_tokenizer
from transformers.integrations.gguf.gguf_tokenizer_mapping import GGUF_PRE_TOKENIZER_SPLITS, GGUF_TOKENIZER_TYPES

from exjax.frontends.gguf.container import GgufFile
from exjax_ir.errors import UnsupportedError, warn

_ADVICE = "give the original model's tokenizer with tokenizer="
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_CHINESE_AND_KOREAN = "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"
# A file only names the rule that splits text into words. These are the patterns, one after another, of the rules in
# llama.cpp's llama-vocab.cpp that transformers' table lacks.
_MORE_SPLITS = {
    "default gpt-2 phi-2 mpt olmo jais gigachat trillion exaone4 mellum a.x-4.0 granite-docling": [_GPT2],
    "smollm starcoder refact command-r codeshell exaone minerva-7b mellum2": [r"\p{N}", _GPT2],
    "stablelm2 hunyuan solar-open": [GGUF_PRE_TOKENIZER_SPLITS["qwen2"]],
    "falcon": [r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}"],
    "bloom poro-chat gpt3-finnish": [r" ?[^(\s|.,!?\u2026\u3002\uff0c\u3001\u0964\u06d4\u060c)]+"],
    "deepseek-coder": [r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _CHINESE_AND_KOREAN, r"\p{N}"],
}
_SPLITS = {name: splits for names, splits in _MORE_SPLITS.items() for name in names.split()} | {
    name: [split] for name, split in GGUF_PRE_TOKENIZER_SPLITS.items()
}
# These take a word that is in the vocabulary whole, and start a text with BOS unless the file says otherwise.
_LIKE_LLAMA_3 = "llama3 llama-v3 llama-bpe falcon3 falcon-h1 midm-2.0 jina-v5-nano lfm2 tekken pixtral"
# These compose accents, which only newer files state.
_COMPOSING = "qwen2", "qwen35", "deepseek-r1-qwen"
# A file has one EOS, where a chat model has several. llama.cpp also ends an answer at these control tokens.
_ENDS = """<|eot_id|> <|eom_id|> <|end_of_text|> <|im_end|> <|endoftext|> <|end|> <end_of_turn> <eos> <turn|>
<|tool_response> <EOT> <end_of_utterance> <｜end▁of▁sentence｜>"""
_WHOLE = TokenType.CONTROL, TokenType.USER_DEFINED


def _settings(file: GgufFile) -> dict[str, Any]:
    prefix = "tokenizer.ggml."
    return {key.removeprefix(prefix): value for key, value in file.metadata.items() if key.startswith(prefix)}


def end_tokens(file: GgufFile) -> list[int]:
    settings = _settings(file)
    stated = [settings[key] for name in ("eos", "eot", "eom") if (key := f"{name}_token_id") in settings]
    pairs = enumerate(zip(settings.get("tokens", ()), settings.get("token_type", ())))
    named = [number for number, (token, type) in pairs if type in _WHOLE and token in _ENDS.split()]
    return list(dict.fromkeys(stated + named))


def read_tokenizer(file: GgufFile) -> Any:
    """`None` if the file has no vocabulary."""
    settings = _settings(file)
    if not settings.get("tokens"):
        return None
    kind, rule = settings.get("model"), settings.get("pre")
    if kind not in GGUF_TOKENIZER_TYPES:
        raise UnsupportedError(f"transformers cannot build its kind of tokenizer, {kind!r:.40}; {_ADVICE}")
    if kind == "gpt2" and rule is None:
        warn(
            f"{file.path} does not say how to split text into words, so GPT-2's rule serves; if it is wrong, {_ADVICE}"
        )
    elif kind == "gpt2" and rule not in _SPLITS:
        raise UnsupportedError(f"it splits text into words by the rule {rule!r:.40}, which exjax lacks; {_ADVICE}")

    architecture, vocabulary, options = get_gguf_tokenizer(str(file.path))
    described = json.loads(convert_gguf_tokenizer(architecture, vocabulary)[0].to_str())
    _keep_the_files_tokens(described, settings)
    if architecture == "phi3" and kind == "llama":  # its chat tokens swallow the white space after them
        for token in described["added_tokens"]:
            token["rstrip"] = token["content"] not in ("<unk>", "<s>", "<|endoftext|>")
    elif kind == "llama" and settings.get("add_space_prefix") is False:
        _drop_space_prefix(described)
    tokenizer = Tokenizer.from_str(json.dumps(described))
    if kind == "gpt2":
        _split_words(tokenizer, settings)
        options.setdefault("add_bos_token", rule in _LIKE_LLAMA_3.split())
    elif kind == "t5":
        options.setdefault("add_eos_token", True)
        if table := settings.get("precompiled_charsmap"):
            tokenizer.normalizer = normalizers.Precompiled(bytes(byte % 256 for byte in table))
    options = {"add_bos_token": False, "clean_up_tokenization_spaces": False, **options}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **options)


def _keep_the_files_tokens(described: dict[str, Any], settings: Mapping[str, Any]) -> None:
    """The class that transformers borrows adds special tokens of its own, for which the model has no rows.

    Of a byte-level vocabulary, it also loses the whole tokens that have a space or a rare letter in them.
    """
    tokens = settings["tokens"]
    added = {token["id"]: token for token in described["added_tokens"] if token["id"] < len(tokens)}
    if settings["model"] == "gpt2":
        described["model"]["vocab"] = {token: number for number, token in enumerate(tokens)}
        flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
        added = {
            number: {"id": number, "content": token, "special": type == TokenType.CONTROL, **flags}
            for number, (token, type) in enumerate(zip(tokens, settings.get("token_type", ())))
            if type in _WHOLE
        }
    described["added_tokens"] = list(added.values())


def _drop_space_prefix(described: dict[str, Any]) -> None:
    if (described["pre_tokenizer"] or {}).get("type") == "Metaspace":
        described["pre_tokenizer"]["prepend_scheme"] = "never"
        described["decoder"]["decoders"] = [
            step for step in described["decoder"]["decoders"] if step["type"] != "Strip"
        ]


def _split_words(tokenizer: Tokenizer, settings: Mapping[str, Any]) -> None:
    rule = settings.get("pre", "default")
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in _SPLITS[rule]]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    tokenizer.model.ignore_merges = rule in _LIKE_LLAMA_3.split()
    if settings.get("normalizer.nfc", rule in _COMPOSING):
        tokenizer.normalizer = normalizers.NFC()
