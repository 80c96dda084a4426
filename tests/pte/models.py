"""Small models, each of which packs many ops into one export. Needs torch, but not exjax."""

import torch
from torch import nn
from torch._higher_order_ops.map import map as map_over
from torch._higher_order_ops.scan import scan
from torch.nn import functional as F


def build(model, *shapes, dtype=torch.float32):
    """A seeded instance of the class `model`, and an input of each shape."""
    torch.manual_seed(0)
    module = model().eval().to(dtype).requires_grad_(False)
    for layer in module.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.running_mean.normal_()
            layer.running_var.uniform_(0.5, 2)
    return module, tuple(torch.randn(shape).to(dtype) for shape in shapes)


class Cnn(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2))
        self.block = nn.Sequential(nn.Conv2d(8, 8, 3, padding=1, groups=8), nn.ReLU6(), nn.Conv2d(8, 8, 1))
        self.head = nn.Linear(8, 5)

    def forward(self, x):
        x = self.stem(x)
        return self.head(F.adaptive_avg_pool2d(x + self.block(x), 1).flatten(1))


class Windows(nn.Module):
    """Every size differs between height and width, so that no two can be swapped unseen."""

    def __init__(self):
        super().__init__()
        self.first = nn.Conv2d(4, 6, (3, 2), (2, 1), (1, 2), (1, 2), groups=2)
        self.layers = nn.ModuleList(
            [
                nn.Conv2d(6, 12, (2, 3), groups=6, bias=False),
                nn.ConvTranspose2d(6, 4, (3, 2), (2, 1), (1, 0), groups=2),
                nn.ConvTranspose2d(6, 3, 3, 2, 1, (1, 0)),
                nn.MaxPool2d((2, 3), 2, (0, 1), ceil_mode=True),
                nn.AvgPool2d((3, 2), (1, 2), (1, 0), count_include_pad=False),
                nn.Upsample((7, 9), mode="bilinear"),
                nn.Upsample((7, 9), mode="bilinear", align_corners=True),
                nn.PReLU(6),
                nn.PReLU(),
                nn.ConstantPad2d((1, 2, 0, 3), 0.5),
            ]
        )
        self.gray, self.line = nn.Conv2d(1, 3, 2), nn.Conv1d(4, 3, 3, 2, 1)
        self.gain = nn.Parameter(torch.randn(1, 6, 1, 1))

    def forward(self, x):
        y = self.first(x)
        moved = y[:, 1:4, 2:], torch.cat([y, y * self.gain], 1), y.permute(0, 3, 1, 2), y.mean((2, 3), keepdim=True)
        others = self.gray(x[:, :1]), self.line(x.flatten(2)), y.max(3, keepdim=True)[0], y.amax(2, keepdim=True)
        return *(layer(y) for layer in self.layers), *moved, *others


class Arithmetic(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(6, 5)
        self.matrix, self.vector = nn.Parameter(torch.randn(6, 3)), nn.Parameter(torch.randn(3))

    def forward(self, x, y):
        positive, rows = x.abs() + 0.5, x.flatten(0, 1)
        unary = (torch.neg, torch.floor, torch.ceil, torch.sigmoid, torch.tanh, torch.exp, torch.sin, torch.cos)
        binary = (torch.sub, torch.mul, torch.minimum, torch.maximum)
        return (
            *(fn(x) for fn in (*unary, F.gelu, F.hardswish, F.relu, F.hardtanh)),
            *(fn(positive) for fn in (torch.sqrt, torch.rsqrt, torch.log)),
            *(fn(x, y) for fn in binary),
            *(torch.cat([x, positive, -x, x * 2, x * 3][:count], -1) for count in (2, 3, 4, 5)),
            *(y / positive, x**2, x.softmax(-1), x.clamp(max=0.3), F.leaky_relu(x, 0.2), F.elu(x, 0.7)),
            *(self.linear(x).relu(), rows @ self.matrix, torch.addmm(self.vector, rows, self.matrix), x @ x.mT),
            *(x.unsqueeze(-1), x.sum() * 2, (x + y).clone()),
        )


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.norm, self.qkv = nn.Embedding(10, 8), nn.LayerNorm(8), nn.Linear(8, 24)

    def forward(self, tokens):
        batch, length = tokens.shape
        x = self.norm(self.embedding(tokens) + torch.arange(length)[:, None] / length)
        q, k, v = (part.view(batch, length, 2, 4).transpose(1, 2) for part in self.qkv(x).split(8, -1))
        return F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)[:, -1]


class Portable(nn.Module):
    """Out-variants with several results, lists, dtypes and optional arguments, and views with no instruction."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(12))

    def forward(self, x):
        index = x.argmax(1)
        return (
            *(*x.topk(2), *x.max(0), *x.split([1, 3], 1), *x.unbind(0), x.var(1), x.sum(dtype=torch.float64)),
            *(x[:, index], x.to(torch.int32), torch.full((2,), 3), torch.arange(1.0, 7, 2), x.cumsum(1), x[:0] + 1),
            *(
                (x * 2).view(12).sin() * self.weight,
                x.view(2, 6) + self.weight.view(2, 6),
                x.div(2, rounding_mode="floor"),
            ),
            *(torch.where(x > 0, x, 0.5), x.index_put((index % 3,), x[0]), x.as_strided((2, 2), (1, 2), 1), x.t()),
        )


class Flow(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)

    def forward(self, x, y):
        def inner(x):
            return torch.cond(x[0, 0] > 0, lambda x: x.view(-1).cos().view_as(x), lambda x: self.linear(x), (x,))

        def step(carry, row):
            carry = (carry.flip(0) + row).tanh()
            return carry, carry * y

        chosen = torch.cond(x.sum() > 0, inner, lambda x: x * y, (x,))
        return chosen, map_over(lambda row, y: row.sin() + y, x, y), *scan(step, y * 2, x)


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.ones(2, 3))
        self.register_buffer("cache", torch.zeros(4, 3))

    def forward(self, x, position):
        before = self.total.view(6) * 2
        self.total.add_(x)
        self.cache[position] = x
        x.mul_(3)
        return before, self.cache.sum(0)


class Nested(nn.Module):
    def forward(self, pair, factor, *, offset):
        return {"sum": pair[0] + pair[1] * factor, "rest": [offset - 1, 7]}


class Mlp(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 6))


class Layers(nn.Module):
    """Each result comes from one quantized layer."""

    def __init__(self):
        super().__init__()
        convolutions = nn.Conv2d(4, 6, 3, 2, 1), nn.Conv2d(4, 8, 3, groups=4), nn.ConvTranspose2d(4, 3, 2, 2)
        self.layers = nn.ModuleList([*convolutions, nn.Sequential(nn.Linear(6, 5), nn.ReLU())])

    def forward(self, x, y):
        return *(layer(x) for layer in self.layers), x + y, x * y, torch.cat([x, y], 1)
