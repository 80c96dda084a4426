"""A small diffusion U-Net, after DDPM: it predicts the noise in an image at a time step."""

import torch
from torch import nn
from torch.nn import functional as F

WIDTHS = (64, 128, 192, 256)  # at 64², 32², 16² and 8²
ATTENDING = WIDTHS[2:]
TIME_WIDTH, GROUPS, HEAD_SIZE = 256, 32, 64


class Attention(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm = nn.GroupNorm(GROUPS, width)
        self.query, self.key, self.value, self.out = (nn.Linear(width, width) for _ in range(4))

    def forward(self, x):
        tokens = self.norm(x).flatten(2).mT
        heads = (f(tokens).unflatten(2, (-1, HEAD_SIZE)).transpose(1, 2) for f in (self.query, self.key, self.value))
        mixed = F.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2)
        return x + self.out(mixed).mT.reshape(x.shape)


class Block(nn.Module):
    def __init__(self, inputs, width):
        super().__init__()
        self.first = nn.Sequential(nn.GroupNorm(GROUPS, inputs), nn.SiLU(), nn.Conv2d(inputs, width, 3, padding=1))
        self.time = nn.Sequential(nn.SiLU(), nn.Linear(TIME_WIDTH, width))
        self.second = nn.Sequential(nn.GroupNorm(GROUPS, width), nn.SiLU(), nn.Conv2d(width, width, 3, padding=1))
        self.shortcut = nn.Identity() if inputs == width else nn.Conv2d(inputs, width, 1)
        self.attention = Attention(width) if width in ATTENDING else nn.Identity()

    def forward(self, x, time):
        return self.attention(self.shortcut(x) + self.second(self.first(x) + self.time(time)[:, :, None, None]))


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        top, bottom = WIDTHS[0], WIDTHS[-1]
        self.register_buffer("frequencies", 10000 ** -torch.linspace(0, 1, top // 2))
        self.time = nn.Sequential(nn.Linear(top, TIME_WIDTH), nn.SiLU(), nn.Linear(TIME_WIDTH, TIME_WIDTH))
        self.stem = nn.Conv2d(3, top, 3, padding=1)
        self.down = nn.ModuleList(map(Block, (top, *WIDTHS), WIDTHS))
        self.shrink = nn.ModuleList([*(nn.Conv2d(w, w, 3, 2, 1) for w in WIDTHS[:-1]), nn.Identity()])
        self.middle = Block(bottom, bottom)
        self.up = nn.ModuleList(Block(below + w, w) for below, w in zip((bottom, *WIDTHS[::-1]), WIDTHS[::-1]))
        doubling = (nn.Sequential(nn.Upsample(scale_factor=2), nn.Conv2d(w, w, 3, padding=1)) for w in WIDTHS[:0:-1])
        self.grow = nn.ModuleList([*doubling, nn.Identity()])
        self.head = nn.Sequential(nn.GroupNorm(GROUPS, top), nn.SiLU(), nn.Conv2d(top, 3, 3, padding=1))

    def forward(self, image, step):
        angles = step[:, None] * self.frequencies
        time = self.time(torch.cat([angles.sin(), angles.cos()], 1))
        x, skipped = self.stem(image), []
        for block, shrink in zip(self.down, self.shrink):
            skipped.append(block(x, time))
            x = shrink(skipped[-1])
        x = self.middle(x, time)
        for block, grow in zip(self.up, self.grow):
            x = grow(block(torch.cat([x, skipped.pop()], 1), time))
        return self.head(x)
