"""The benchmark's models and their inputs. Exported files are kept in `.cache/models`."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

CACHE = Path(__file__).parent.parent / ".cache/models"
CNNS = ("resnet50", "mobilenetv2", "efficientnet", "unet")
TRANSFORMERS = ("vit", "minilm", "distilgpt2", "wav2vec2")
MODELS = (*CNNS, *TRANSFORMERS)
OTHERS = ("convnext", "whisper", "swin", "llama")  # not run by default: they show whether the speed carries over
DECODER, DECODER_SOURCE = "smollm2", "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENS = 128
NEW_TOKENS = 32


def noise(*shape):
    return lambda random, batch: random.standard_normal((batch, *shape), np.float32)


def tokens(length):
    return lambda random, batch: random.integers(1000, 20000, (batch, length))


def full_mask(random, batch):
    return np.ones((batch, TOKENS), np.int64)


def time_steps(random, batch):
    return random.integers(0, 1000, batch).astype(np.float32)


@dataclass(frozen=True)
class Model:
    """`architecture` names a class of transformers. Without a `source`, the weights are always random."""

    architecture: str | None
    source: str | None = None
    config: dict = field(default_factory=dict)
    inputs: tuple[Callable, ...] = (noise(3, 224, 224),)


IMAGENET = {"num_labels": 1000}
B0 = {"width_coefficient": 1.0, "depth_coefficient": 1.0, "image_size": 224, "hidden_dim": 1280}
MINILM = {"hidden_size": 384, "num_hidden_layers": 6, "num_attention_heads": 12, "intermediate_size": 1536}
LLAMA = {"hidden_size": 512, "num_hidden_layers": 6, "num_attention_heads": 8, "intermediate_size": 1408}
CATALOGUE = {
    "resnet50": Model("ResNetForImageClassification", "microsoft/resnet-50", IMAGENET),
    "mobilenetv2": Model("MobileNetV2ForImageClassification", None, IMAGENET),
    "efficientnet": Model("EfficientNetForImageClassification", None, IMAGENET | B0),
    "unet": Model(None, inputs=(noise(3, 64, 64), time_steps)),
    "vit": Model("ViTForImageClassification", "google/vit-base-patch16-224", IMAGENET),
    "minilm": Model("BertModel", "sentence-transformers/all-MiniLM-L6-v2", MINILM, (tokens(TOKENS), full_mask)),
    "distilgpt2": Model("GPT2LMHeadModel", "distilbert/distilgpt2", {"n_layer": 6}, (tokens(TOKENS),)),
    "wav2vec2": Model("Wav2Vec2ForCTC", "facebook/wav2vec2-base-960h", inputs=(noise(2 * 16000),)),
    "convnext": Model("ConvNextForImageClassification", None, IMAGENET | {"layer_scale_init_value": 0.5}),
    "whisper": Model("WhisperModel", inputs=(noise(80, 3000),)),  # only the encoder of Whisper-tiny
    "swin": Model("SwinForImageClassification", None, IMAGENET),
    "llama": Model("LlamaModel", None, LLAMA | {"num_key_value_heads": 2}, (tokens(512),)),
}


def build(name, pretrained=True, weights=None):
    """The model as a module from its positional inputs to one tensor. With `pretrained` off, nothing is downloaded.

    `weights` is a saved state_dict for a random model, so that making it up does not count toward an engine's memory.
    """
    import torch

    if name == DECODER:
        return build_decoder()
    torch.manual_seed(0)
    if name == "unet":
        from benchmarks.unet import UNet

        module = UNet()
    else:
        module = from_transformers(name, pretrained)
    if weights:
        module.load_state_dict(torch.load(weights, mmap=True), assign=True)
    elif is_random(name, pretrained):
        with torch.no_grad():
            randomize(module.eval(), inputs(name, batch=4, seed=1))
    return module.eval()


def from_transformers(name, pretrained):
    import torch
    import transformers as hf

    class FirstOutput(torch.nn.Module):
        def __init__(self, model):
            super().__init__()
            self.model = model

        def forward(self, x, mask=None):
            options = {"use_cache": False} if name in ("distilgpt2", "llama") else {}
            return self.model(x, **options)[0] if mask is None else self.model(x, attention_mask=mask)[0]

    entry = CATALOGUE[name]
    cls = getattr(hf, entry.architecture)
    model = cls(cls.config_class(**entry.config)) if is_random(name, pretrained) else cls.from_pretrained(entry.source)
    if name == "efficientnet":  # its own takes the same mean with a window wider than the input, which OpenVINO refuses
        model.efficientnet.pooler = torch.nn.AdaptiveAvgPool2d(1)
    return FirstOutput(model.encoder if name == "whisper" else model)


def randomize(module, sample):
    """Make every layer matter. With the initial weights, activations vanish and every comparison passes."""
    import torch

    for layer in module.modules():
        for name, parameter in layer.named_parameters(recurse=False):
            if "bias" in name:
                parameter.normal_(0, 0.1)
            elif name == "weight" and "Norm" in type(layer).__name__:
                parameter.normal_(1, 0.1)
            elif name == "weight" and isinstance(layer, torch.nn.Linear | torch.nn.Conv1d | torch.nn.Conv2d):
                parameter.normal_(0, parameter[0].numel() ** -0.5)
    if norms := [layer for layer in module.modules() if isinstance(layer, torch.nn.BatchNorm2d)]:
        for norm in norms:
            norm.train().momentum = 1.0
        module(*map(torch.from_numpy, sample))


def build_decoder():
    """Greedy decoding in eager PyTorch with its own cache, from one token to the next `NEW_TOKENS`."""
    import torch
    import transformers as hf

    model = hf.AutoModelForCausalLM.from_pretrained(DECODER_SOURCE, dtype=torch.float32).eval()

    class Decoder(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = model

        def forward(self, token):
            tokens, cache = [token[None]], hf.DynamicCache(config=model.config)
            for _ in range(NEW_TOKENS):
                tokens.append(model(tokens[-1], past_key_values=cache, use_cache=True).logits[:, -1:].argmax(-1))
            return torch.cat(tokens[1:], 1)[0]

    return Decoder()


def inputs(name, batch=1, seed=0):
    if name == DECODER:
        return (np.array([504]),)  # "The"
    random = np.random.default_rng(seed)
    return tuple(make(random, batch) for make in CATALOGUE[name].inputs)


def is_random(name, pretrained):
    return not pretrained or (name != DECODER and not CATALOGUE[name].source)


def path(name, suffix, batch=1, pretrained=True):
    return CACHE / f"{name}{f'-batch{batch}' * (batch > 1)}{'-random' * (not pretrained)}{suffix}"
