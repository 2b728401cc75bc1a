"""The default network: a coarse-to-fine ICNet that is inverse-consistent by construction.

Inside, a pair travels as a batch of 2B: all the fixed images, then all the moving ones.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..geometry import compose, integrate, resize_field, sample, voxel_coordinates
from .blocks import UNet, conv, conv_block
from .sparse_sampling import sample_features


def _as_batch(pair: Tensor) -> Tensor:
    """All the fixed images and then all the moving ones, centred for the encoder."""
    return torch.cat([pair[:, :1], pair[:, 1:]]) - 0.5


def _swapped(both: Tensor) -> Tensor:
    return both.roll(both.shape[0] // 2, 0)


def _first_less_second(both: Tensor) -> Tensor:
    first, second = both.chunk(2)
    return first - second


def _gap_and_mean(both: Tensor) -> tuple[Tensor, Tensor]:
    first, second = both.chunk(2)
    return first - second, first.lerp(second, 0.5)


def _both_ways(velocity: Tensor) -> Tensor:
    return integrate(torch.cat([velocity, -velocity]), squarings=2)


def _warped(features: Tensor, field: Tensor) -> Tensor:
    voxels = field + voxel_coordinates(field)
    if not torch.jit.is_scripting() and not torch.jit.is_tracing():
        return sample_features(features, voxels)
    return sample(features, voxels)


def _slope(volume: Tensor, axis: int) -> Tensor:
    """Central differences with the edges repeated, in the volume's own layout."""
    size, slope = volume.shape[axis], torch.empty_like(volume)
    torch.sub(volume.narrow(axis, 2, size - 2), volume.narrow(axis, 0, size - 2), out=slope.narrow(axis, 1, size - 2))
    for end, before in [(0, 0), (size - 1, size - 2)]:
        slope.narrow(axis, end, 1).copy_(volume.narrow(axis, before, 2).diff(dim=axis))
    return slope.mul_(0.5)


def _demons(gap: Tensor, mean: Tensor) -> tuple[Tensor, Tensor]:
    """Demons' force between two feature maps (3 channels), and how well each axis is determined (4)."""
    forces, energies = [], []
    for axis in [2, 3, 4]:
        slope = _slope(mean, axis)
        forces.append((gap * slope).mean(1))
        energies.append(slope.square().mean(1))
    energies.append(gap.square().mean(1))
    force, energy = torch.stack(forces, 1).float(), torch.stack(energies, 1).float()
    total = energy.sum(1, keepdim=True) + 0.02
    return 4 * force / total, 2 * energy / total


def _laplacian(field: Tensor) -> Tensor:
    padded, result = F.pad(field, [1, 1, 1, 1, 1, 1], mode="replicate"), -6 * field
    result.add_(padded[..., 2:, 1:-1, 1:-1]).add_(padded[..., :-2, 1:-1, 1:-1])
    result.add_(padded[..., 1:-1, 2:, 1:-1]).add_(padded[..., 1:-1, :-2, 1:-1])
    return result.add_(padded[..., 1:-1, 1:-1, 2:]).add_(padded[..., 1:-1, 1:-1, :-2])


def _as_input(parts: list[Tensor], weight: Tensor) -> Tensor:
    """Joins channels, with zeros up to the convolution's width, in the type and layout that it runs fastest in."""
    rows = [part.movedim(1, -1).to(weight.dtype) for part in parts]
    spare = weight.shape[1] - sum([part.shape[1] for part in parts])
    rows.append(rows[0].new_zeros(list(rows[0].shape[:-1]) + [spare]))  # noqa: RUF005 (TorchScript)
    return torch.cat(rows, -1).movedim(-1, 1)


class _Step(nn.Module):
    """Predicts the velocity N(a, b) - N(b, a), of at most `bound` voxels, from two half-way feature maps."""

    def __init__(self, features: int, width: int, depth: int, bound: float) -> None:
        super().__init__()
        self.odd = conv(features + 8, width, bias=False)
        self.even = conv(features + 8, width)
        self.body = conv_block(*[width] * (depth + 1))
        self.head = conv(width, 3, bias=False)
        self.bound = bound
        nn.init.zeros_(self.head.weight)

    def forward(self, features: Tensor, from_middle: Tensor) -> Tensor:
        hidden = self._both_orders(features, from_middle)
        change = self.head(_first_less_second(self.body(hidden)) + _first_less_second(hidden))
        return self.bound * torch.tanh(change.to(from_middle.dtype).contiguous() / 8)

    def _both_orders(self, features: Tensor, from_middle: Tensor) -> Tensor:
        odd, even = self._inputs(features, from_middle)
        # Odd inputs change sign when the images swap and even ones don't, so both orders share these convolutions.
        odd, even = self.odd(odd).movedim(1, -1), self.even(even).movedim(1, -1)
        signs = 1 - 2 * torch.arange(2, dtype=odd.dtype, device=odd.device).view(2, 1, 1, 1, 1, 1)
        return F.leaky_relu_(torch.addcmul(even, odd, signs).flatten(0, 1).movedim(-1, 1), 0.1)

    def _inputs(self, features: Tensor, from_middle: Tensor) -> tuple[Tensor, Tensor]:
        gap, mean = _gap_and_mean(_warped(features, from_middle))
        force, certainty = _demons(gap.detach(), mean.detach())
        bending = _laplacian(_first_less_second(from_middle.detach()))
        return _as_input([gap, force, bending], self.odd.weight), _as_input([mean, certainty], self.even.weight)


class _Level(nn.Module):
    """The steps at one resolution. They update each image's field from the half-way space, and its field back."""

    def __init__(self, channels: int, features: int, steps: int, width: int, depth: int, bound: float) -> None:
        super().__init__()
        self.match = conv(channels, features, 1)
        self.steps = nn.ModuleList([_Step(features, width, depth, bound) for _ in range(steps)])

    def forward(
        self, encoded: Tensor, from_middle: Tensor, to_middle: Tensor, both_ways: bool = True
    ) -> tuple[Tensor, Tensor]:
        """Unless `both_ways`, it gives just the moving image's field from the middle, and the fixed one's to it."""
        features = self.features(encoded)
        size = list(features.shape[2:])
        from_middle, to_middle = resize_field(from_middle, size), resize_field(to_middle, size)
        for index, step in enumerate(self.steps):
            velocity = step(features, from_middle)
            if both_ways or index + 1 < len(self.steps):
                update = _both_ways(velocity)
                from_middle, to_middle = compose(update, from_middle), compose(to_middle, _swapped(update))
            else:
                update = integrate(-velocity, squarings=2)
                from_middle = compose(update, from_middle.chunk(2)[1])
                to_middle = compose(to_middle.chunk(2)[0], update)
        return from_middle, to_middle

    def outwards(self, features: Tensor, from_middle: Tensor) -> Tensor:
        """Only the fields from the middle."""
        from_middle = resize_field(from_middle, list(features.shape[2:]))
        for step in self.steps:
            from_middle = compose(_both_ways(step(features, from_middle)), from_middle)
        return from_middle

    def features(self, encoded: Tensor) -> Tensor:
        rows = self.match(encoded).to(self.match.weight.dtype).movedim(1, -1)
        return F.rms_norm(rows, [rows.shape[-1]], None, 1e-3).movedim(-1, 1)


class PyramidICNet(nn.Module):
    """Maps a pair (B, 2, X, Y, Z), fixed then moving, to (B, 6, X, Y, Z): the forward, then the backward field.

    Fields are in voxels, with `warped(p) = moving(p + forward(p))`. Swapping the images swaps the two fields.
    Any size works, and so does TorchScript. A new network has random weights; the shipped ones expect affinely
    aligned 2 mm images along the RAS axes, with tissue near 1 and the background at 0.
    """

    is_pair_network = keeps_coordinates_exact = True
    coarsest, feature_widths = 8, (64, 48, 16)

    def __init__(self) -> None:
        super().__init__()
        self.encoder = UNet([16, 48, 64, 96], decoder_depths=[2, 1, 1])
        self.levels = nn.ModuleList(
            [
                _Level(channels=64, features=24, steps=2, width=64, depth=2, bound=0.5),
                _Level(channels=48, features=24, steps=2, width=32, depth=2, bound=0.625),
                _Level(channels=16, features=16, steps=1, width=24, depth=1, bound=1.0),
            ]
        )
        self.to(memory_format=torch.channels_last_3d)  # type: ignore[call-overload]

    def forward(self, pair: Tensor) -> Tensor:
        x, y, z = pair.shape[2], pair.shape[3], pair.shape[4]
        padded = F.pad(pair, [0, -z % 8, 0, -y % 8, 0, -x % 8])
        return self.stages(padded, True)[0][-1][..., :x, :y, :z]

    @torch.jit.export
    def halfway(self, pair: Tensor, skipped: int = 0) -> Tensor:
        """The fields (2B, 3, ...) from the space half-way between the images to each fixed and then each moving one.

        This is less work than `forward`, for sizes that are multiples of 8. Each `skipped` level halves their size.
        """
        encoded = self.encoder(_as_batch(pair), skipped)
        from_middle = pair.new_zeros([2 * pair.shape[0], 3, 1, 1, 1])
        for level in self.levels:
            if len(encoded) > 0:
                from_middle = level.outwards(level.features(encoded.pop(0)), from_middle)  # type: ignore[operator]
        return from_middle

    @torch.jit.export
    def stages(self, pair: Tensor, both_ways: bool = True) -> tuple[list[Tensor], list[Tensor]]:
        """For training, on sizes that are multiples of 8: results at a quarter, a half and the whole of the size.

        Returns:
            Both fields (B, 6, ...) after each level, in that level's voxels, and the encoder's features
            (2B, 64 | 48 | 16, ...) of all the fixed images and then all the moving ones. Unless `both_ways`, the
            last level gives only the forward field, which is less work.
        """
        encoded = self.encoder(_as_batch(pair))
        from_middle = pair.new_zeros([2 * pair.shape[0], 3, 1, 1, 1])
        to_middle = from_middle
        fields = []
        for index, level in enumerate(self.levels):
            if both_ways or index + 1 < len(self.levels):
                from_middle, to_middle = level(encoded[index], from_middle, to_middle)
                fields.append(torch.cat(compose(to_middle, _swapped(from_middle)).chunk(2), 1))
            else:
                to_moving, from_fixed = level(encoded[index], from_middle, to_middle, False)
                fields.append(compose(from_fixed, to_moving))
        return fields, encoded
