"""The benchmark's models and their inputs. Exported files are kept in `.cache/models`."""

from pathlib import Path

import numpy as np

CACHE = Path(__file__).parent.parent / ".cache/models"
CNNS = ("resnet50", "mobilenetv2")
TRANSFORMERS = ("vit", "minilm", "distilgpt2")
MODELS = (*CNNS, *TRANSFORMERS)
DECODER, DECODER_SOURCE = "smollm2", "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENS = 128
NEW_TOKENS = 32


def build(name, pretrained=True, weights=None):
    """The model as a module from its positional inputs to one tensor. With `pretrained` off, nothing is downloaded.

    `weights` is a saved state_dict for a random model, so that making it up does not count toward an engine's memory.
    """
    import torch
    import transformers as hf

    if name == DECODER:
        return build_decoder()
    minilm = hf.BertConfig(hidden_size=384, num_hidden_layers=6, num_attention_heads=12, intermediate_size=1536)
    cls, source, config = {
        "resnet50": (hf.ResNetForImageClassification, "microsoft/resnet-50", hf.ResNetConfig(num_labels=1000)),
        "mobilenetv2": (hf.MobileNetV2ForImageClassification, None, hf.MobileNetV2Config(num_labels=1000)),
        "vit": (hf.ViTForImageClassification, "google/vit-base-patch16-224", hf.ViTConfig(num_labels=1000)),
        "minilm": (hf.BertModel, "sentence-transformers/all-MiniLM-L6-v2", minilm),
        "distilgpt2": (hf.GPT2LMHeadModel, "distilbert/distilgpt2", hf.GPT2Config(n_layer=6)),
    }[name]

    class FirstOutput(torch.nn.Module):
        def __init__(self, model):
            super().__init__()
            self.model = model

        def forward(self, x, mask=None):
            options = {"use_cache": False} if name == "distilgpt2" else {}
            return self.model(x, **options)[0] if mask is None else self.model(x, attention_mask=mask)[0]

    torch.manual_seed(0)
    if pretrained and source:
        return FirstOutput(cls.from_pretrained(source)).eval()
    module = FirstOutput(cls(config))
    if weights:
        module.load_state_dict(torch.load(weights, mmap=True), assign=True)
    elif name in CNNS:  # with the initial statistics, activations vanish and every comparison passes
        for layer in module.modules():
            if isinstance(layer, torch.nn.BatchNorm2d):
                layer.momentum = 1.0
        with torch.no_grad():
            module.train()(torch.from_numpy(inputs(name, batch=4, seed=1)[0]))
    return module.eval()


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
    if name in ("minilm", "distilgpt2"):
        ids = random.integers(1000, 20000, (batch, TOKENS))
        return (ids, np.ones_like(ids)) if name == "minilm" else (ids,)
    return (random.standard_normal((batch, 3, 224, 224), np.float32),)


def is_random(name, pretrained):
    return name == "mobilenetv2" or not pretrained


def path(name, suffix, batch=1, pretrained=True):
    return CACHE / f"{name}{f'-batch{batch}' * (batch > 1)}{'-random' * (not pretrained)}{suffix}"
