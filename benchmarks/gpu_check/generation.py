"""A Llama's greedy token in bfloat16, int8 and int4, beside transformers with a static cache and CUDA graphs."""

import json
from functools import partial

import numpy as np

from benchmarks.gpu_check import goals
from benchmarks.gpu_check.worker import OURS, PEER, Engine, seconds_of

INT8, INT4 = "int8-weights", "int4-weights"
ENGINES, CHECKPOINTS = {OURS: 0.28, INT8: 0.18, INT4: 0.15, PEER: 0}, True
TIME_GOAL, BANDWIDTH_GOAL, QUANTIZED_GOALS = 0.9, 0.7, {INT8: 0.65, INT4: 0.5}
CAPACITY, PROMPT, FEW, MANY = 256, 64, 8, 72
# See `judge`. Rounding grows through random layers: with 32 narrow ones, int8 scores 0.97 in torch, and int4 0.43.
LEAST_SCORES = {PEER: 0.95, OURS: 0.95, INT8: 0.85, INT4: 0.2}


def cases(args):
    return ["llama-tiny" if args.tiny else "llama-8b"]


def start(case, engine, scratch):
    vocabulary = json.loads((scratch / case / "config.json").read_text())["vocab_size"]
    random = np.random.default_rng(0)

    def new_prompt():
        """So that none is found in a cache."""
        return random.integers(vocabulary, size=PROMPT).tolist()

    first = new_prompt()
    generate, *rest = start_torch(scratch / case, first) if engine == PEER else [start_exjax(scratch / case, engine)]

    def token_seconds():
        """In the difference of two answers, the time for the prompt cancels."""
        few, many = (seconds_of(generate, new_prompt(), count) for count in (FEW, MANY))
        return (many - few) / (MANY - FEW)

    return Engine(token_seconds, np.array(generate(first, MANY)), *rest)


def start_exjax(folder, engine):
    import exjax

    program = exjax.from_transformers(folder, CAPACITY, dtype="bfloat16")
    return exjax.Generator(program if engine == OURS else exjax.quantize(program, None, engine, report=None)).generate


def start_torch(folder, judged_prompt):
    """Its loop is quicker than transformers' own `generate`, since it never waits for a token."""
    import torch
    import transformers

    from benchmarks.gpu_check import peer

    torch.set_grad_enabled(False)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="bfloat16").to(peer.DEVICE)
    cache, tensor = transformers.StaticCache(model.config, CAPACITY), partial(torch.tensor, device=peer.DEVICE)

    def next_token(ids):
        return model(ids, past_key_values=cache, use_cache=True, logits_to_keep=1).logits.argmax(-1)

    step = peer.compiled(next_token, **{"triton.cudagraphs": True})

    def generate(prompt, count):
        cache.reset()
        tokens = [next_token(tensor([prompt]))]
        while len(tokens) < count:
            tokens.append(step(tokens[-1]).clone())  # the graph's next run writes over its result
        return torch.cat(tokens, 1)[0].tolist()

    def judge_tokens(engine, tokens):
        logits = model(tensor([[*judged_prompt, *tokens[:-1].tolist()]]), use_cache=False).logits
        return judge(tokens, peer.to_numpy(logits[0, PROMPT - 1 :]), LEAST_SCORES[engine])

    def figures():
        read = sum(weight.nbytes for weight in model.parameters()) - model.get_input_embeddings().weight.nbytes
        return {"GB read": read / 1e9, "GB/s": bandwidth() / 1e9} | peer.handicaps()

    return generate, judge_tokens, figures


def bandwidth():
    """Bytes a second in a large copy on the device, counting reads and writes."""
    import torch

    from benchmarks.gpu_check import peer

    source, copies = torch.rand(2**28 if peer.IS_CUDA else 2**20, device=peer.DEVICE), 20
    target = torch.empty_like(source)
    times = [seconds_of(lambda: peer.finished([target.copy_(source) for _ in range(copies)])) for _ in range(3)]
    return 2 * copies * source.nbytes / min(times)


def judge(tokens, logits, least):
    """Two greedy answers part at the first near tie. So the peer reads the answer, and scores each of its tokens.

    A token scores 1 if it has the peer's highest logit, and 0 if it has the mean, as a random token does on average.
    """
    logits = logits - logits.mean(1, keepdims=True)
    score = np.mean(logits[np.arange(len(tokens)), tokens] / logits.max(1))
    is_right = len(tokens) == MANY and score >= least
    return bool(is_right), f"its tokens score {score:.3f} in transformers' logits, and need {least}"


def report(results):
    parts = []
    for case, result in results.items():
        ours, read = goals.figure(result, OURS), goals.figure(result, PEER, "GB read")
        rate, measured = ours and read and 1000 * read / ours, goals.figure(result, PEER, "GB/s")
        rows = [
            goals.ratio_row("bfloat16, ms over transformers'", ours, goals.figure(result, PEER), TIME_GOAL),
            goals.ratio_row("bfloat16, GB/s of weights over a copy's", rate, measured, BANDWIDTH_GOAL, at_least=True),
        ]
        for scheme, goal in QUANTIZED_GOALS.items():
            rows.append(goals.ratio_row(f"{scheme}, ms over bfloat16's", goals.figure(result, scheme), ours, goal))
        parts += [goals.table(f"A token of {case}", rows), goals.closeness(result)]
    return "\n".join([*parts, goals.notes(results)])
