"""Small models in which the rule "tensor" has something to find, each with its arguments."""

import torch
from torch import nn
from torch.nn import functional


class HandWritten(nn.Module):
    """Joined queries, keys and values; a joined gate; matrices of K × N; and a low-rank pair, as LoRA adds."""

    def __init__(self, heads=4):
        super().__init__()
        self.heads, self.first, self.norm = heads, nn.Linear(8, 32), nn.LayerNorm(32)
        self.qkv, self.out = nn.Linear(32, 96), nn.Linear(32, 32)
        self.gate_up, self.down = nn.Linear(32, 256, bias=False), nn.Linear(128, 32)
        self.lora_a, self.lora_b = nn.Linear(32, 4, bias=False), nn.Linear(4, 32, bias=False)
        self.w1, self.b1, self.w2 = (nn.Parameter(torch.randn(shape) / 8) for shape in [(32, 128), (128,), (128, 32)])
        self.dropout, self.head = nn.Dropout(0.25), nn.Linear(32, 40)

    def forward(self, x):
        x = self.first(x)
        query, key, value = self.qkv(self.norm(x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        weights = torch.einsum("bhqd,bhkd->bhqk", query, key).softmax(-1)
        x = x + self.out((weights @ value).transpose(1, 2).flatten(2))
        x = x + self.lora_b(self.lora_a(self.norm(x)))
        gate, up = self.gate_up(self.norm(x)).chunk(2, -1)
        x = x + self.dropout(self.down(functional.silu(gate) * up))
        x = x + (self.norm(x) @ self.w1 + self.b1).relu() @ self.w2
        return self.head(self.norm(x))


def hand_written(heads=4):
    torch.manual_seed(0)
    return HandWritten(heads).eval(), torch.randn(4, 6, 8)


def of_transformers(name):
    """The model, and its arguments by name."""
    import transformers as t

    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4, "intermediate_size": 64}
    text = {"vocab_size": 128, "use_cache": False, "bos_token_id": 0, "eos_token_id": 0}
    wide = sizes | text | {"hidden_size": 128, "intermediate_size": 384, "num_key_value_heads": 2}
    model = {
        "gpt2": lambda: t.GPT2LMHeadModel(t.GPT2Config(n_embd=32, n_layer=1, n_head=4, n_positions=16, **text)),
        "bert": lambda: t.BertForMaskedLM(t.BertConfig(**sizes, vocab_size=99, max_position_embeddings=16)),
        "t5": lambda: t.T5ForConditionalGeneration(
            t.T5Config(d_model=32, d_kv=8, d_ff=64, num_layers=1, num_heads=4, **text)
        ),
        "vit": lambda: t.ViTForImageClassification(t.ViTConfig(**sizes, image_size=8, patch_size=4)),
        "llama": lambda: t.LlamaForCausalLM(t.LlamaConfig(**wide | {"num_hidden_layers": 2})),
        "mixtral": lambda: t.MixtralForCausalLM(t.MixtralConfig(**wide, num_local_experts=4)),
    }[name]()
    ids = torch.randint(1, 99, (4, 6))
    others = {"vit": {"pixel_values": torch.randn(4, 3, 8, 8)}, "t5": {"input_ids": ids, "decoder_input_ids": ids + 0}}
    return model.eval(), others.get(name, {"input_ids": ids})
