"""Modules that make a row's gradient incurable, or run out of memory, where a batch asks for it."""

import random

import torch
from torch import nn

from .helpers import DEVICE, VOCABULARY, batch_of, net

OUT_OF_MEMORY = "CUDA out of memory. Tried to allocate 2.00 GiB"


class Incurable(nn.Module):
    """The root of zero has an infinite slope, so a row whose first frame is zero gets NaN."""

    def forward(self, x):
        return x + (x.abs().float() * self.alive).sqrt().to(x.dtype) * 0.01


def incurable_net():
    model = net(middle=Incurable())
    model.dropout.p = 0.0

    def note_rows(module, args):
        module.middle.alive = (args[0][:, :1, :1] != 0).to(DEVICE)

    model.register_forward_pre_hook(note_rows)
    return model


def incurable(number=0, row=2):
    batch = batch_of(number)
    batch[0][row, 0] = 0
    return batch


class _FailsInBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, owner):
        ctx.owner = owner
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        factor = random.uniform(1, 2) if ctx.owner.is_random else 1
        ctx.owner.check("backward", gradient)
        return gradient * factor, None


class Shortage(nn.Module):
    """Runs out of memory in one pass, `times` times, for inputs of more than `most` frames."""

    is_random = False

    def __init__(self):
        super().__init__()
        # A list, since a retry puts plain attributes back.
        self.plan = [None, 0, 0]

    def arm(self, when, times=1, most=0):
        self.plan[:] = when, times, most

    def check(self, when, x):
        if self.plan[0] == when and self.plan[1] and x.shape[1] > self.plan[2]:
            self.plan[1] -= 1
            raise torch.cuda.OutOfMemoryError(OUT_OF_MEMORY)

    def forward(self, x):
        self.check("forward", x)
        return _FailsInBackward.apply(x, self)


def short_net(**options):
    """The shortage comes after BatchNorm and dropout, with parameters on both sides of it."""
    model = net(**options)
    model.output = nn.Sequential(Shortage(), model.output, nn.Linear(8, VOCABULARY)).to(DEVICE)
    return model, model.output[0]


class Codebook(nn.Module):
    """Keeps a moving average of its inputs, in one of the three ways in which modules write."""

    def __init__(self, way, start=0.0):
        super().__init__()
        self.way = way
        self.register_buffer("average", torch.full((8,), start))
        self.register_buffer("mask", torch.full((3,), -float("inf")), persistent=False)

    def forward(self, x):
        if self.training:
            mean = x.detach().mean((0, 1))
            if self.way == "replaced":
                self.average = self.average.lerp(mean, 0.1)
            elif self.way == "observed":
                self.average.copy_(torch.minimum(self.average, mean))
            else:
                (self.average.data if self.way == "data" else self.average).lerp_(mean, 0.1)
        return x
