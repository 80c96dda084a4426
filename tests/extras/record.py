"""Writes a tiny chat model into a folder, with transformers' answers. This runs in the environment that has torch."""

import json
import sys
from pathlib import Path

import tokenizers
import transformers

import exjax
from tests.generation.models import greedy, tiny

QUESTION, COUNT = "Why is the sky blue?", 8
TEMPLATE = "{% for message in messages %}<s>{{ message.content | trim }}</s>{% endfor %}<s>"


def record(folder):
    trained = tokenizers.ByteLevelBPETokenizer()
    trained.train_from_iterator([QUESTION], min_frequency=1, special_tokens=["<pad>", "<s>", "</s>"])
    # As in published files, whose settings for training must not reach a prompt.
    trained.enable_padding(length=24)
    trained.enable_truncation(3)
    backend = tokenizers.Tokenizer.from_str(trained.to_str())
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=TEMPLATE)
    model = tiny("llama", vocab_size=len(tokenizer), num_hidden_layers=1)
    words = [token for token in range(len(tokenizer)) if tokenizer.decode(token).isalpha()]
    model.generation_config.suppress_tokens = sorted(set(range(len(tokenizer))) - set(words))

    folder.mkdir(parents=True, exist_ok=True)
    exjax.save(exjax.from_transformers(model, 32, tokenizer=tokenizer), folder / "chat.exjax")
    chat = tokenizer.apply_chat_template([{"role": "user", "content": QUESTION}], return_dict=False)
    prompts = {"chat": chat, "raw": tokenizer(QUESTION).input_ids}
    answers = {name: tokenizer.decode(greedy(model, prompt, COUNT)) for name, prompt in prompts.items()}
    (folder / "answers.json").write_text(json.dumps({"question": QUESTION, "count": COUNT, **answers}))


if __name__ == "__main__":
    record(Path(sys.argv[1]))
