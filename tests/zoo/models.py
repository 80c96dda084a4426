"""The zoo's table: `build(name)` gives a seeded tiny model in eval mode, with the arguments of one call."""

import torch
import transformers as hf
from torch import nn
from torch.utils import _pytree as pytree

ENCODER = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 48}
TEXT = {**ENCODER, "vocab_size": 99, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
DECODER = {**TEXT, "num_key_value_heads": 2, "use_cache": False}
SEQ2SEQ = {
    "d_model": 32,
    "encoder_layers": 1,
    "decoder_layers": 1,
    "encoder_attention_heads": 4,
    "decoder_attention_heads": 4,
    "encoder_ffn_dim": 48,
    "decoder_ffn_dim": 48,
}
TOKENS = {"vocab_size": 99, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "use_cache": False}
PATCHES = {**ENCODER, "image_size": 32, "patch_size": 8}
RESNET = {"embedding_size": 8, "hidden_sizes": [16, 32, 32], "depths": [1, 2, 1]}
WAVEFORM = {
    **ENCODER,
    "conv_dim": (16, 16),
    "conv_stride": (5, 2),
    "conv_kernel": (10, 3),
    "num_conv_pos_embeddings": 8,
    "num_conv_pos_embedding_groups": 2,
}


def image(size=32):
    return lambda: {"pixel_values": torch.randn(2, 3, size, size)}


def text():
    mask = torch.arange(9) < torch.tensor([[9], [6]])
    return {"input_ids": torch.randint(3, 99, (2, 9)) * mask, "attention_mask": mask.long()}


def translation():
    return text() | {"decoder_input_ids": torch.randint(3, 99, (2, 5))}


def waveform():
    return {"input_values": torch.randn(2, 400)}


def spectrogram():
    return {"input_features": torch.randn(2, 8, 24), "decoder_input_ids": torch.randint(3, 99, (2, 5))}


def from_transformers(class_name, inputs, **config):
    def make():
        model_class = getattr(hf, class_name)
        return model_class(model_class.config_class(**config)), (), inputs()

    return make


def from_torch(module, *shapes):
    return lambda: (module(), tuple(torch.randn(shape) for shape in shapes), {})


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1, padding_mode="reflect"), nn.InstanceNorm2d(8))
        self.middle = nn.Sequential(nn.MaxPool2d(2), nn.Conv2d(8, 16, 3, padding=1), nn.GroupNorm(4, 16), nn.SiLU())
        self.up = nn.ConvTranspose2d(16, 8, 2, stride=2)
        self.head = nn.Sequential(nn.Conv2d(16, 4, 1), nn.PReLU(4), nn.PixelShuffle(2))

    def forward(self, x):
        skip = self.down(x)
        return self.head(torch.cat([skip, self.up(self.middle(skip))], dim=1))


def video_network():
    features = [nn.Conv3d(3, 8, 3, padding=1), nn.BatchNorm3d(8), nn.ReLU(inplace=True), nn.MaxPool3d(2)]
    return nn.Sequential(*features, nn.AdaptiveAvgPool3d((1, 2, 2)), nn.Flatten(), nn.Dropout(), nn.Linear(32, 5))


def resnet_backbone(*stages):
    return {"model_type": "resnet", **RESNET, "out_indices": list(stages)}


MODELS = {
    # Vision
    "resnet": from_transformers("ResNetForImageClassification", image(64), **RESNET, num_labels=10),
    "mobilenet_v2": from_transformers(
        "MobileNetV2ForImageClassification", image(96), depth_multiplier=0.25, num_labels=10
    ),
    "convnext": from_transformers("ConvNextModel", image(), num_stages=2, hidden_sizes=[8, 16], depths=[1, 1]),
    "regnet": from_transformers("RegNetModel", image(64), **RESNET, groups_width=8),
    "vit": from_transformers("ViTForImageClassification", image(), **PATCHES, num_labels=10),
    "dinov2": from_transformers("Dinov2Model", image(48), **PATCHES),
    "swin": from_transformers(
        "SwinModel", image(), image_size=32, patch_size=2, embed_dim=8, depths=[2, 1], num_heads=[2, 2], window_size=4
    ),
    "segformer": from_transformers(
        "SegformerForSemanticSegmentation",
        image(),
        num_encoder_blocks=2,
        depths=[1, 1],
        sr_ratios=[2, 1],
        hidden_sizes=[8, 16],
        num_attention_heads=[1, 2],
        decoder_hidden_size=16,
    ),
    "clip": from_transformers("CLIPModel", lambda: text() | image()(), text_config=TEXT, vision_config=PATCHES),
    "unet": from_torch(UNet, (2, 3, 16, 16)),
    "video": from_torch(video_network, (2, 3, 4, 10, 10)),
    # Detection
    "detr": from_transformers(
        "DetrForObjectDetection", image(64), **SEQ2SEQ, backbone_config=resnet_backbone(3), num_queries=5
    ),
    "deformable_detr": from_transformers(
        "DeformableDetrForObjectDetection",
        image(64),
        **SEQ2SEQ | {"d_model": 64, "decoder_layers": 2},
        backbone_config=resnet_backbone(2, 3),
        num_feature_levels=2,
        num_queries=5,
    ),
    "yolos": from_transformers(
        "YolosForObjectDetection", image(48), **PATCHES | {"image_size": [32, 32]}, num_detection_tokens=5
    ),
    # Text encoders
    "bert": from_transformers("BertModel", text, **TEXT),
    "roberta": from_transformers("RobertaForMaskedLM", text, **TEXT),
    "albert": from_transformers("AlbertModel", text, **TEXT, embedding_size=16),
    "mpnet": from_transformers("MPNetModel", text, **TEXT),
    "deberta_v2": from_transformers(
        "DebertaV2Model", text, **TEXT, relative_attention=True, position_buckets=8, pos_att_type=["p2c", "c2p"]
    ),
    "modernbert": from_transformers("ModernBertModel", text, **TEXT, local_attention=4, cls_token_id=1, sep_token_id=2),
    "fnet": from_transformers("FNetModel", lambda: {"input_ids": text()["input_ids"]}, **TEXT),
    # Decoders
    "gpt2": from_transformers("GPT2LMHeadModel", text, **TOKENS, n_embd=32, n_layer=2, n_head=4, n_positions=32),
    "llama": from_transformers("LlamaForCausalLM", text, **DECODER),
    "qwen3": from_transformers("Qwen3ForCausalLM", text, **DECODER, head_dim=8),
    "gemma2": from_transformers("Gemma2ForCausalLM", text, **DECODER, head_dim=8, sliding_window=4),
    "gpt_neox": from_transformers("GPTNeoXForCausalLM", text, **TEXT, use_cache=False),
    "opt": from_transformers("OPTForCausalLM", text, **TEXT, ffn_dim=48, word_embed_proj_dim=16, use_cache=False),
    "bloom": from_transformers("BloomForCausalLM", text, **TOKENS, hidden_size=32, n_layer=2, n_head=4),
    "mamba": from_transformers("MambaForCausalLM", text, **TOKENS, hidden_size=16, state_size=4, num_hidden_layers=1),
    # Encoder-decoders
    "t5": from_transformers(
        "T5ForConditionalGeneration", translation, **TOKENS, d_model=32, d_kv=8, d_ff=48, num_layers=1, num_heads=4
    ),
    "bart": from_transformers("BartForConditionalGeneration", translation, **TOKENS, **SEQ2SEQ),
    "transformer": from_torch(lambda: nn.Transformer(32, 4, 1, 1, 48, batch_first=True), (2, 7, 32), (2, 5, 32)),
    # Mixtures of experts
    "mixtral": from_transformers("MixtralForCausalLM", text, **DECODER, num_local_experts=4),
    "qwen3_moe": from_transformers(
        "Qwen3MoeForCausalLM", text, **DECODER, num_experts=4, num_experts_per_tok=2, moe_intermediate_size=16
    ),
    "gpt_oss": from_transformers(
        "GptOssForCausalLM", text, **DECODER, head_dim=8, num_local_experts=4, num_experts_per_tok=2, sliding_window=4
    ),
    # Speech and other sequences
    "whisper": from_transformers(
        "WhisperForConditionalGeneration",
        spectrogram,
        **TOKENS,
        **SEQ2SEQ,
        num_mel_bins=8,
        max_source_positions=12,
        decoder_start_token_id=1,
    ),
    "wav2vec2": from_transformers("Wav2Vec2ForCTC", waveform, **WAVEFORM),
    "wav2vec2_conformer": from_transformers(
        "Wav2Vec2ConformerModel", waveform, **WAVEFORM, conv_depthwise_kernel_size=5
    ),
    "lstm": from_torch(lambda: nn.LSTM(8, 16, 2, batch_first=True, bidirectional=True), (2, 6, 8)),
    "gru": from_torch(lambda: nn.GRU(8, 16, 2), (6, 2, 8)),
}


@torch.no_grad()
def build(name, dtype=torch.float32):
    """Return `(module, args, kwargs)`."""
    torch.manual_seed(0)
    module, args, kwargs = MODELS[name]()
    module.eval()
    _stir_parameters(module)
    _fit_batch_norms(module, args, kwargs)
    args, kwargs = pytree.tree_map(lambda x: x.to(dtype) if x.is_floating_point() else x, (args, kwargs))
    return module.to(dtype), args, kwargs


def _stir_parameters(module):
    """Initial biases are zero and scales one, and attention is nearly uniform: all of that would hide faults."""
    for parameter in module.parameters():
        fan_in = parameter[0].numel() if parameter.ndim > 1 else 1
        parameter += min(0.1, 0.5 / fan_in**0.5) * torch.randn_like(parameter)


def _fit_batch_norms(module, args, kwargs):
    """With its initial statistics a deep network's activations vanish, and any output would pass."""
    norms = [m for m in module.modules() if isinstance(m, nn.modules.batchnorm._BatchNorm)]
    for norm in norms:
        norm.train().momentum = 1.0
    if norms:
        module(*args, **kwargs)
    module.eval()
