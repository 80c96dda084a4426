"""Tiny tokenizers of each family, and the `Text` that a converted model would have with one."""

import functools
from types import SimpleNamespace

import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from exjax.frontends.transformers.attachments import attachments
from exjax.generation.settings import Settings
from exjax.generation.text import Text

SPECIAL = ["<unk>", "<s>", "</s>", "<|turn|>"]
WORDS = ["a", "b", "ab", ".", ",", "'", "n", "t", "s", "n't", "'s", "ve", "abcdef"]
BYTES = [*dict.fromkeys("a \né猫".encode())]
FAMILIES = ["byte_level", "byte_fallback", "metaspace", "wordpiece"]


def backend_of(family):
    pieces = [*WORDS, "▁", *(f"▁{word}" for word in WORDS)]
    if family == "byte_level":
        splitter = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        spelled = [splitter.pre_tokenize_str(piece.replace("▁", " "))[0][0] for piece in [*pieces, "\né猫"]]
        cut = spelled.pop()
        names = dict.fromkeys([*SPECIAL, *spelled, *cut, "a" + cut[1], cut[2:4], *"cdef"])
        backend = Tokenizer(models.BPE({name: n for n, name in enumerate(names)}, []))
        backend.pre_tokenizer, backend.decoder = splitter, decoders.ByteLevel()
    elif family == "wordpiece":
        names = [*SPECIAL, *WORDS, *(f"##{word}" for word in WORDS)]
        backend = Tokenizer(models.WordPiece({name: n for n, name in enumerate(names)}, unk_token="<unk>"))
        backend.pre_tokenizer, backend.decoder = pre_tokenizers.BertPreTokenizer(), decoders.WordPiece()
    else:
        has_bytes = family == "byte_fallback"
        names = [*SPECIAL, *pieces, *(f"<0x{byte:02X}>" for byte in BYTES if has_bytes)]
        backend = Tokenizer(models.Unigram([(name, -1.0) for name in names], 0, has_bytes))
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
        backend.pre_tokenizer = pre_tokenizers.Metaspace()
        backend.decoder = decoders.Sequence(steps) if has_bytes else decoders.Metaspace()
    return backend


@functools.cache
def tokenizer_of(family, **options):
    special = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>", "extra_special_tokens": ["<|turn|>"]}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend_of(family), **special, **options)


@functools.cache
def text_of(tokenizer):
    model = SimpleNamespace(generation_config=transformers.GenerationConfig(), config=transformers.LlamaConfig())
    texts = attachments(model, tokenizer, {"vocabulary": len(tokenizer)})
    settings = Settings.of(texts)
    return Text(texts, settings), settings
