"""The whole network: stages of a denoiser that says how sure it is, and a data step that believes it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad, silu

from cassi_fast.models.inputs import checked_truth
from cassi_fast.models.interface import Network
from cassi_fast.ops.fused import fused, steps
from cassi_fast.solvers.problem import Camera

from .basis import lifted, mixed
from .belief import DARK, SPREADS, Doubts, Profiles
from .config import AnyCamConfig
from .data_step import DataStep
from .denoiser import Denoiser, smoothed
from .inputs import ALL_TRAITS, Images, Inputs
from .views import TINY, mean_of

CONTEXT = 32
BEST_ERROR = 1e-5  # of a scene's power; the loss flattens out below it
HALFWAY_WEIGHT = 0.1


class AnyCam(Network):
    """A network for any camera, any noise and any number of views. Its result is in the measurement's units.

    Takes the fields of `AnyCamConfig`.

    >>> from cassi_fast import CASSI
    >>> camera = CASSI(torch.rand(16, 16), bands=8)
    >>> AnyCam(stages=2)(camera(torch.rand(1, 8, 16, 16)), camera).shape
    torch.Size([1, 8, 16, 16])
    """

    Config = AnyCamConfig
    config: AnyCamConfig

    def __init__(self, stages: int = AnyCamConfig.stages, **settings: Any) -> None:
        super().__init__()
        self.config = config = AnyCamConfig.create(stages=stages, **settings)
        # The context, which tunes every part, is the sum of these four.
        self.camera, self.noise = nn.Linear(ALL_TRAITS, CONTEXT), nn.Linear(2, CONTEXT)
        self.places = nn.Parameter(0.3 * torch.randn((stages + 1) * CONTEXT))
        self.started = nn.Parameter(0.3 * torch.randn(CONTEXT))

        self.denoisers = nn.ModuleList(Denoiser(config, CONTEXT) for _ in range(config.denoisers))
        self.profiles = Profiles(config.components, CONTEXT)
        self.data_step = DataStep(config, CONTEXT)

    def forward(
        self,
        y: Images,
        camera: Camera | Sequence[Camera],
        *,
        valid: Images | None = None,
        start: Tensor | None = None,
    ) -> Tensor:
        """The cube (B, L, H, W) for the plain band sum ``y`` (B, H, W'). The batch may be left out.

        Args:
            y, camera: one view, or lists of them at one exposure. The first camera is a `CASSI`.
            valid: false at pixels to leave out, for each view.
            start: a cube that is nearly right, such as the last frame's. Only the last stages run.
        """
        inputs = self._inputs(y, camera, valid)
        cube = self._unfold(inputs, start)[0].clamp_min(0).mul_(inputs.unit).contiguous()
        return cube if inputs.is_batch else cube[0]

    def loss(
        self,
        y: Images,
        camera: Camera | Sequence[Camera],
        truth: Tensor,
        *,
        valid: Images | None = None,
        start: Tensor | None = None,
    ) -> Tensor:
        """The mean logarithm of each cube's squared error, which falls as the mean PSNR rises."""
        inputs = self._inputs(y, camera, valid)
        cube, halfway = self._unfold(inputs, start)
        truth = inputs.in_units(checked_truth(truth, cube, None))
        floor = BEST_ERROR * mean_of(truth.square()) + TINY
        errors = cube - truth, inputs.canvas.to_scene(halfway) - mixed(truth, inputs.analysis)
        last, middle = ((mean_of(error.square()) + floor).log().mean() for error in errors)
        return last + HALFWAY_WEIGHT * middle

    def _inputs(self, y: Images, camera: Camera | Sequence[Camera], valid: Images | None) -> Inputs:
        with torch.autocast(self.started.device.type, enabled=False):
            return Inputs(y, camera, valid, self.started, self.config.components)

    def _unfold(self, inputs: Inputs, start: Tensor | None) -> tuple[Tensor, Tensor]:
        """The cube, and the components that a denoiser gave halfway."""
        device = self.started.device.type
        precision = torch.autocast(device, enabled=torch.is_autocast_enabled(device))
        with torch.autocast(device, enabled=False):  # conjugate gradients need float32
            config, views = self.config, (inputs.shots, inputs.sides)
            first = 0 if start is None else config.stages - (config.followed or (config.stages + 1) // 2)
            places = self.places.view(-1, CONTEXT)
            setting = self.camera(inputs.traits) + (0 if start is None else self.started)
            present = inputs.cosines[0].sign()
            iterations = config.iterations * min(len(inputs.shots), 3)  # each shot is whitened as if it were alone

            context = silu(setting + places[0])
            belief = self.profiles.belief(*self._first_guess(inputs, start), present, context)
            basis = inputs.cosines.repeat(len(context), 1, 1)
            estimate = self.data_step(belief, basis, *views, context, iterations + 1, refits=start is not None)
            memory, halfway, depth = None, belief.mean, 0.2 * (inputs.grey + DARK)
            news = smoothed(estimate.moved) + TINY if start is not None and config.followed else None
            for stage in range(first, config.stages):
                context = silu(setting + places[stage + 1] + self.noise(estimate.noise))
                denoiser = self.denoisers[stage * config.denoisers // config.stages]
                maps = belief.trace, inputs.coverage, inputs.grey
                mean, doubts, memory = denoiser(*estimate[:3], *maps, memory, present, context, precision)
                mean = mean if news is None else _within(mean, estimate.components, news)
                mean = lifted(mean, depth, estimate.basis, inputs.analysis)
                belief = self.profiles.belief(mean, doubts, present, context)
                estimate = self.data_step(belief, estimate.basis, *views, context, iterations, refits=stage > 0)
                halfway = mean if stage == max(first, config.stages // 2 - 1) else halfway
            return inputs.canvas.to_scene(mixed(estimate.components, estimate.basis)), halfway

    def _first_guess(self, inputs: Inputs, start: Tensor | None) -> tuple[Tensor, Doubts]:
        if start is None:
            mean, size = pad(inputs.grey, (0, 0, 0, 0, 0, self.config.components - 1)), 0.6
        else:
            like = inputs.canvas.to_scene(inputs.shots[0].cover)
            start = inputs.in_units(checked_truth(start, like, None, "start"))
            mean, size = inputs.canvas.from_scene(mixed(start, inputs.analysis)), 0.15
        light = mean[:, :1].abs()
        sizes = (size * (light + DARK)).repeat(1, SPREADS + 1, 1, 1)
        return mean, Doubts(sizes, (size / 6 * mean,), (size / 6 * light).square())


@fused
def _within(mean: Tensor, before: Tensor, news: Tensor) -> Tensor:
    """No further from ``before`` than the new frame has moved the start, which the prior would else wear down."""
    change = mean - before
    return before + change * steps.rsqrt(1 + steps.channel_dot(change, change) / news)
