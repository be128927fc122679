"""Random fused functions, checked forward and backward against PyTorch in float64.

``python -m tests.random_graphs 20000`` checks that many on the CPU, and lists the seeds of those that miss.
"""

import argparse
import operator
import random

import torch
import torch.nn.functional as F

import cassi_fast as cf
from cassi_fast.ops.fused import fused, steps

ACTIVATIONS = [
    *(F.gelu, F.relu, F.silu, torch.sigmoid, torch.tanh, steps.hard_sigmoid, steps.normalize, torch.sin),
    *(lambda x: F.leaky_relu(x, 0.2), lambda x: 1.5 - x, lambda x: x / 3 + 2, lambda x: x * 0.5, operator.neg),
    *(lambda x: (x * x + 1).rsqrt(), lambda x: (x**2 + 1).sqrt(), lambda x: 2 / (x.square() + 1)),
    *(lambda x: steps.scale_border(x, 1.5), lambda x: x.softmax(1), lambda x: F.relu(x + 1, inplace=True)),
    *(lambda x: x.sum(1, keepdim=True), lambda x: x.mean(1, keepdim=True), lambda x: x.flip(3)),
]


class Graph:
    """Its function draws the same steps and tensors each time, so it can be run in any precision."""

    def __init__(self, seed, widths=(1, 2, 3, 5, 8, 16, 33), most_steps=12):
        self.seed, self.widths, self.most_steps = seed, widths, most_steps

    def results_and_gradients(self, dtype, device="cpu", nudge=0.0):
        self.random, self.generator = random.Random(self.seed), torch.Generator().manual_seed(self.seed)
        self.dtype, self.device, self.nudge, self.leaves, self.weights = dtype, device, nudge, [], {}
        pick = self.random.choice
        unit = pick([1, 2, 2, 4, 4])
        size = pick([1, 1, 2, 3]), pick([1, 2, 3, 4, 6, 13]), unit * pick([1, 2, 3]), unit * pick(self.widths)
        results = fused(self.function)(self.tensor(*size))
        probes = [self.tensor(*result.shape, learned=False) for result in results]
        loss = sum((result * probe).sum() for result, probe in zip(results, probes, strict=True))
        gradients = torch.autograd.grad(loss, self.leaves, materialize_grads=True) if loss.requires_grad else ()
        return [tensor.detach().cpu().double() for tensor in (*results, *gradients)]

    def tensor(self, *shape, scale=1.0, learned=True):
        values, noise = torch.randn(2, *shape, generator=self.generator).double()
        tensor = (scale * values * (1 + self.nudge * noise)).to(self.device, self.dtype)
        # The truth stays contiguous: PyTorch's convolution and instance norm fail on some channels-last tensors.
        if len(shape) == 4 and self.random.random() < 0.2 and self.dtype is torch.float32:
            tensor = tensor.contiguous(memory_format=torch.channels_last)
        if learned and self.random.random() < 0.85:
            self.leaves.append(tensor.requires_grad_())
        return tensor

    def weight(self, *shape, fan_in=1):
        """Often one that was used before."""
        if shape not in self.weights or self.random.random() < 0.5:
            self.weights[shape] = self.tensor(*shape, scale=fan_in**-0.5)
        return self.weights[shape]

    def bias(self, channels):
        return self.weight(channels) if self.random.random() < 0.4 else None

    def divisor(self, channels):
        return self.random.choice([n for n in range(1, channels + 1) if channels % n == 0])

    def function(self, x):
        self.images, self.sums = [x], []
        makers = [self.activation, self.convolution, self.arithmetic, self.channels] * 3
        makers += [self.resizing, self.resizing, self.broadcast, self.across_channels, self.across_pixels, self.folded]
        for _ in range(self.random.randint(1, self.most_steps)):
            image = self.random.choice(self.images[-2:] if self.random.random() < 0.7 else self.images)
            made = self.random.choice(makers)(image)
            if made.shape[1] <= 64:
                self.images.append(made)
        results = [self.images[-1], *self.random.choices(self.images + self.sums, k=self.random.randint(0, 2))]
        del self.images, self.sums  # what is still in use gets stored
        return results

    def partner(self, x, *channels):
        """Another image of that size, with one of those numbers of channels."""
        size = x.shape[2:]
        fitting = [a for a in self.images if a.shape[2:] == size and (not channels or a.shape[1] in channels)]
        if fitting and self.random.random() < 0.8:
            return self.random.choice(fitting)
        return self.tensor(len(x), self.random.choice(channels or (1, 2, 5)), *size)

    def activation(self, x):
        return self.random.choice(ACTIVATIONS)(x)

    def convolution(self, x):
        pick, channels = self.random.choice, x.shape[1]
        groups = pick([1, 1, channels, self.divisor(channels)])
        outputs, inputs = groups * pick([1, 2, 3, 12] if groups == 1 else [1, 1, 2]), channels // groups
        window = pick([(1, 1), (1, 1), (3, 3), (3, 3), (1, 3), (5, 1), (3, 5), (7, 7)])
        batch = (len(x),) if self.random.random() < 0.15 else ()
        shape = (*batch, outputs, inputs, *(() if batch and window == (1, 1) else window))
        weight, bias = self.weight(*shape, fan_in=inputs * window[0] * window[1]), self.bias(outputs)
        return steps.convolve(x, weight, bias) if batch else F.conv2d(x, weight, bias, padding="same", groups=groups)

    def arithmetic(self, x):
        other = self.partner(x, x.shape[1], x.shape[1], 1)
        pair = (x, other) if self.random.random() < 0.5 else (other, x)
        return self.random.choice([operator.add, operator.sub, operator.mul, lambda a, b: a / (b * b + 1)])(*pair)

    def broadcast(self, x):
        shape = [
            size if self.random.random() < share else 1
            for size, share in zip(x.shape, (0.5, 0.8, 0.2, 0.2), strict=True)
        ]
        other = self.weight(*shape[self.random.choice([0, 0, 1, 3]) :]) if self.random.random() < 0.9 else self.weight()
        pair = (x, other) if self.random.random() < 0.5 else (other, x)
        return self.random.choice([operator.add, operator.sub, operator.mul])(*pair)

    def channels(self, x):
        if self.random.random() < 0.5:
            parts = [x, *(self.partner(x) for _ in range(self.random.randint(1, 2)))]
            self.random.shuffle(parts)
            return torch.cat(parts, 1)
        if self.random.random() < 0.5:
            self.images += x.chunk(self.random.randint(2, 3), dim=1)
            return self.images.pop()
        start = self.random.randrange(x.shape[1])
        return x[:, start : self.random.randint(start + 1, x.shape[1])]

    def resizing(self, x):
        pick, (_, channels, height, width) = self.random.choice, x.shape
        size, groups = pick([1, 2, 2, 3, 4, 4, 5]), pick([1, channels, self.divisor(channels)])
        outputs, way = groups * pick([1, 1, 2]), pick(["convolve", "convolve", "shuffle", "interpolate"])
        if height % 2 == width % 2 == 0 and self.random.random() < 0.6:
            if way == "convolve":
                weight = self.weight(outputs, channels // groups, size, size, fan_in=channels // groups * size**2)
                return F.conv2d(x, weight, self.bias(outputs), 2, (size - 1) // 2, groups=groups)
            factor = pick([2, 4]) if height % 4 == width % 4 == 0 else 2
            return F.pixel_unshuffle(x, factor) if way == "shuffle" else steps.downsample(x)
        if height * width > 400:
            return x
        if way == "convolve":
            weight = self.weight(channels, outputs // groups, size, size, fan_in=channels // groups * size)
            return F.conv_transpose2d(x, weight, self.bias(outputs), 2, (size - 1) // 2, size % 2, groups)
        if way == "shuffle" and channels % 4 == 0:
            return F.pixel_shuffle(x, 2)
        return F.interpolate(x, scale_factor=2, mode="bilinear")

    def across_channels(self, x):
        match self.random.randrange(4):
            case 0 if x.shape[1] > 2:
                return steps.layer_norm(x, self.bias(x.shape[1]), self.bias(x.shape[1]), eps=0.01)
            case 1 if x.shape[1] % 2 == 0:
                gate, value = steps.halves(x)
                return steps.gated_gelu(x) if self.random.random() < 0.5 else value * F.gelu(gate)
            case 2:
                return steps.channel_dot(x, self.partner(x, x.shape[1]))
        return steps.softmax(x, self.divisor(x.shape[1]))

    def across_pixels(self, x):
        (_, channels, height, width), way = x.shape, self.random.randrange(4)
        if way == 0 and height * width > 1:
            # F.instance_norm cannot be the truth: with one sample it gets a channels-last gradient wrong.
            return steps.instance_norm(x, self.bias(channels), self.bias(channels), eps=0.01)
        if way == 1:
            self.sums.append(steps.gram(x, self.partner(x, channels), self.divisor(channels)) / (height * width))
            return steps.convolve(x, self.sums[-1].softmax(-1))
        if way == 2:
            self.sums.append(steps.pixel_mean(x) * 2.0)
            return steps.convolve(x, self.sums[-1], self.sums[-1])
        return x * torch.sigmoid(self.convolution(x.mean((2, 3), keepdim=True)).sum(1, keepdim=True))

    def folded(self, x):
        """What the compiler rewrites: a dense convolution of parts that are pointwise convolutions, or upsampled."""

        def dense(a, outputs, size):
            weight = self.weight(outputs, a.shape[1], size, size, fan_in=a.shape[1] * size**2)
            return steps.convolve(a, weight, self.bias(outputs))

        if self.random.random() < 0.3:  # or a projection between an attention matrix and a gain
            channels, outputs = x.shape[1], self.random.choice([1, 3, 8])
            attention = self.weight(len(x), channels, channels // self.divisor(channels), fan_in=channels)
            projected = dense(steps.convolve(x, attention), outputs, self.random.choice([1, 1, 3]))
            return projected * self.weight(outputs, 1, 1)
        parts = [x, self.partner(x), self.partner(x)][: self.random.randint(1, 3)]
        parts = [dense(part, self.random.choice([2, 8]), 1) if self.random.random() < 0.7 else part for part in parts]
        if x.shape[2:].numel() < 100 and self.random.random() < 0.3:
            parts = [steps.upsample(part) for part in parts]
        return dense(steps.concat(*parts), self.random.choice([1, 3]), self.random.choice([1, 1, 3]))

    def misses(self, device="cpu"):
        """The results and gradients that are further from float64's than rounding can explain."""
        actual, expected = self.results_and_gradients(torch.float32, device), self.results_and_gradients(torch.float64)
        assert [a.shape for a in actual] == [e.shape for e in expected]
        errors = [(a - e).norm() - 2e-5 * e.norm() for a, e in zip(actual, expected, strict=True)]
        if all(error <= 0 for error in errors):
            return []
        # Sums cancel and ReLU has a kink. Nudged inputs and PyTorch's own float32 show how much that matters here.
        others = [self.results_and_gradients(torch.float64, nudge=nudge) for nudge in (1e-6, -1e-6)]
        others.append(cf.backend("torch")(self.results_and_gradients)(torch.float32))
        floor = 1e-6 * max(1, *(e.norm() for e in expected))  # for what cancels to exactly zero there
        slack = [floor + 10 * max((other[i] - e).norm() for other in others) for i, e in enumerate(expected)]
        return [index for index, error in enumerate(errors) if not error <= slack[index]]


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.random_graphs", description=__doc__)
    parser.add_argument("count", type=int)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    options, missed = parser.parse_args(), []
    for seed in range(options.first, options.first + options.count):
        try:
            misses = Graph(seed).misses()
        except Exception as error:
            misses = repr(error)
        if misses:
            missed.append(seed)
            print(seed, misses, flush=True)
    print(f"{len(missed)} of {options.count} graphs missed")
    raise SystemExit(bool(missed))


if __name__ == "__main__":
    main()
