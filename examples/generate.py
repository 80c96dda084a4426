"""Stream text from the file that `export_smollm2.py` wrote, with exjax and `tokenizers` alone.

python examples/generate.py smollm2.pt2 "Why is the sky blue?"
"""

import sys
from pathlib import Path

import numpy as np

import exjax

CHAT = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"
MAX_NEW_TOKENS = 128


def generate(run, prompt, count):
    """Yield `count` greedy tokens. The key-value cache is the program's state, so each call takes one token."""
    run.reset()
    tokens = list(prompt)
    for position in range(len(prompt) + count - 1):
        logits = run(input_ids=np.array([[tokens[position]]]), cache_position=np.array([position]))
        if position >= len(prompt) - 1:
            tokens.append(int(np.asarray(logits)[0, -1].argmax()))
            yield tokens[-1]


def main(path, question):
    from tokenizers import Tokenizer
    from tokenizers.decoders import DecodeStream

    tokenizer = Tokenizer.from_file(str(path.with_suffix(".tokenizer.json")))
    run, stream = exjax.compile(exjax.load(path)), DecodeStream(skip_special_tokens=True)
    for token in generate(run, tokenizer.encode(CHAT.format(question)).ids, MAX_NEW_TOKENS):
        if token == tokenizer.token_to_id("<|im_end|>"):
            break
        print(stream.step(tokenizer, token) or "", end="", flush=True)
    print()


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
