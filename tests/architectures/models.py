"""The classes that generate, each as a tiny random model with prompts and transformers' own greedy answers."""

import re
from dataclasses import dataclass

import torch
import transformers
from transformers.models.auto import modeling_auto

from tests.architectures.configs import ORDINARY_TOKENS, tiny_config

MAX_LENGTH, NEW_TOKENS = 32, 12
_PROMPT_LENGTHS = (3, 19, 19)  # two are equal, since some models batch only those
_GROUPS = {
    "causal": modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "seq2seq": modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    "speech": modeling_auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES,
}
_MOST_WEIGHTS = 40_000_000
_VARIED = 12  # distinct tokens in the answers
# The size of the embeddings, the gain of the matrices, and that of attention's values, whose average can drown a token.
_SCALES = [
    (0.3, 1.5, 1.5),
    (1, 1.5, 1.5),
    (1, 2.5, 1),
    (0.1, 2.5, 2.5),
    (1, 1.5, 0.5),
    (1, 2.5, 0.3),
    (3, 1, 0.3),
    (0.1, 1.5, 1.5),
    (3, 2.5, 0.1),
    (1, 4, 0.1),
]


@dataclass(frozen=True)
class Architecture:
    name: str  # of the class
    kind: str  # its config's model_type
    group: str


def architectures():
    """By the name of the class. One that is in several mappings counts for the first."""
    found = {}
    for group, mapping in _GROUPS.items():
        for kind, name in mapping.items():
            if name not in found or kind == getattr(transformers, name).config_class.model_type:
                found[name] = Architecture(name, kind, found[name].group if name in found else group)
    return found


def tiny_model(architecture):
    """In float32, with no end token, so that every answer runs past the windows."""
    model_class = getattr(transformers, architecture.name)
    config = tiny_config(model_class.config_class)
    if architecture.group == "causal" and hasattr(config, "is_decoder"):
        config.is_decoder = True
    with torch.device("meta"):
        count = model_class(config).num_parameters()
    if count > _MOST_WEIGHTS:
        raise ValueError(f"the tiny form still has {count:,} weights")
    torch.manual_seed(0)
    model = model_class(config).float().eval()
    generation = model.generation_config
    generation.update(eos_token_id=None, forced_eos_token_id=None, num_beams=1, do_sample=False)
    if config.is_encoder_decoder and generation.decoder_start_token_id is None:
        generation.decoder_start_token_id = 1
    return model


def example(architecture):
    """A tiny model, prompts and their answers, with the first weights that make the answers varied, if any do."""
    model = tiny_model(architecture)
    prompts = [_prompt(model, length, seed) for seed, length in enumerate(_PROMPT_LENGTHS)]
    initial = {name: weight.clone() for name, weight in model.named_parameters()}
    for seed, scales in enumerate(_SCALES):
        torch.manual_seed(seed)
        _draw_weights(model, initial, *scales)
        answers = [greedy(model, prompt) for prompt in prompts]
        if are_varied(answers):
            break
    return model, prompts, answers


def are_varied(answers):
    """A model that repeats itself would hide a fault."""
    return len({token for answer in answers for token in answer}) >= _VARIED


@torch.no_grad()
def _draw_weights(model, initial, embedding_scale, gain, value_gain):
    """Large enough that every layer shows in the tokens. Vectors stay near their first values, which have meanings."""
    tables = {id(module.weight) for module in model.modules() if isinstance(module, torch.nn.Embedding)}
    for name, weight in model.named_parameters():
        if not weight.is_floating_point():
            continue
        noise = torch.randn_like(weight)
        if id(weight) in tables:
            weight.copy_(embedding_scale * noise)
        elif sum(size > 1 for size in weight.shape) > 1:
            weight.copy_(
                (value_gain if re.search(r"\.(v|value)(_proj)?\.", name) else gain) * weight.shape[-1] ** -0.5 * noise
            )
        elif re.search(r"(norm|ln)[^.]*\.weight$", name, re.IGNORECASE):
            # With gains of one sign, a head that is tied to the embeddings would repeat its input.
            weight.copy_(initial[name] - 1 + noise.sign() + 0.2 * noise)
        else:
            weight.copy_(initial[name].nan_to_num() + (0.02 if name.endswith("bias") else 0.2) * noise)


def _prompt(model, length, seed):
    """Tokens, or else what the model's encoder takes."""
    random, config = torch.Generator().manual_seed(seed), model.config
    if not config.is_encoder_decoder or model.main_input_name == "input_ids":
        return torch.randint(ORDINARY_TOKENS.start, ORDINARY_TOKENS.stop, [length], generator=random).tolist()
    encoder = getattr(config, "encoder_config", config)
    if model.main_input_name in ("input_values", "inputs"):
        shape = [1280 * length]
    elif hasattr(config, "num_mel_bins"):
        shape = [config.num_mel_bins, 2 * config.max_source_positions]
    else:
        names = ["input_feat_per_channel", "feature_projection_input_dim", "num_mel_bins", "hidden_size"]
        shape = [8 * length, next(getattr(encoder, name) for name in names if hasattr(encoder, name))]
    return torch.randn(shape, generator=random).numpy()


def greedy(model, prompt):
    given = torch.as_tensor(prompt)[None]
    has_one_size = given.is_floating_point() and hasattr(model.config, "num_mel_bins")
    mask = {} if has_one_size else {"attention_mask": torch.ones(given.shape[:2], dtype=torch.int64)}
    # Whisper's own `generate` cuts its tokens up into segments, and others' make sound of them.
    tokens = transformers.GenerationMixin.generate(model, given, max_new_tokens=NEW_TOKENS, **mask)
    return tokens[0, -NEW_TOKENS:].tolist()
