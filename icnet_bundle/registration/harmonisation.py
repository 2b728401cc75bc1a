"""Making two aligned scans look alike, so that their difference says where they don't meet."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from ..geometry import Image, gaussian_blur, regrid
from ..geometry.regridding import regrid_smooth
from ..geometry.slabs import slabs
from ..preprocessing.scan import FAINTEST_TISSUE
from .midway import Midway
from .view import View

SAMPLE_MM, BIAS_MM = 4.0, 14.0
# Brightness is compared by this power of the intensities, which mostly sees the brightest tissue and not its share.
POWER = 5
BRIGHTEST_RATIO = 1.15
QUANTILES = (0.002, 0.01, 0.025, 0.05, 0.1, 0.2, 0.35, 0.5, 0.7, 0.9, 0.99)


def as_seen_alike(midway: Midway) -> Midway:
    """The pair with each scan cut into the other's slices, if those are much thicker than its own voxels.

    Thick slices mix tissues by where they happen to fall, and only a scan that is mixed alike can be compared to them.
    """
    scans = []
    for (scan, own, _), (other, matrix, _) in zip(midway.sides, midway.sides[::-1], strict=True):
        tissue, slices = scan.tissue, other.tissue.grid.moved(own @ np.linalg.inv(matrix))
        squared_widths = ((tissue.grid.to_voxel @ slices.affine)[:3, :3] ** 2).sum(1)
        if squared_widths.max() > 4:
            blurred = gaussian_blur(tissue.data, np.sqrt(((squared_widths - 3) / 12).clip(0)))
            scan = replace(scan, tissue=Image(regrid(Image(blurred, tissue.grid), slices), slices))
        scans.append(scan)
    return replace(midway, fixed=scans[0], moving=scans[1])


def harmonised(midway: Midway, one_person: bool) -> Midway:
    """The pair with the same bias field and the same histogram, each meeting the other half-way.

    Equal histograms also take away the reward for squeezing a sulcus shut because a template's is fainter. The change
    is made to the scans' own voxels, since a curve and a blur don't commute.
    """
    grid = midway.grid(SAMPLE_MM)
    half = midway.half_on(grid)
    view = View(midway, grid, half, softness=None)
    images, gains, log_ratio = view.images(half), half.new_ones(1), half.new_zeros(1)
    shared = view.shared(images, half, faintest=2.5 * FAINTEST_TISSUE)
    if int(shared.sum()) < 1 / QUANTILES[0]:
        return midway
    coarse, curves = grid.with_spacing(2 * SAMPLE_MM), _curves(images[:, shared])
    for number in range(5):
        # A curve that is fitted under a strong bias field would absorb part of it.
        evened = images * gains if number < 3 and not one_person else _through(curves, images * gains)
        if one_person and number > 0:  # What is far brighter in one scan is enhanced, and would pass for a bias field.
            evened = evened.minimum(BRIGHTEST_RATIO * evened.flip(0))
        energies = regrid(Image(evened**POWER * shared, grid), coarse, average=True)
        energies = gaussian_blur(energies, BIAS_MM / coarse.spacing[0]) + 1e-4
        log_ratio = log_ratio + regrid(Image((energies[1] / energies[0]).log() / POWER, coarse), grid, extend=True)
        gains = torch.stack([log_ratio / 2, -log_ratio / 2]).exp()
        curves = _curves((images * gains)[:, shared])
    fixed, moving = (
        replace(scan, tissue=_corrected(scan.tissue, Image(gain, grid.moved(matrix)), curve))
        for (scan, matrix, _), gain, curve in zip(midway.sides, gains, curves, strict=True)
    )
    return replace(midway, fixed=fixed, moving=moving)


def _corrected(tissue: Image, gain: Image, curve: Tensor) -> Image:
    evened = regrid_smooth(gain, tissue.grid, extend=True).mul_(tissue.data)
    for rows in slabs(evened.shape, evened.device, times=2):
        evened[rows] = _through(curve[None], evened[None, rows])[0]
    return Image(evened, tissue.grid)


def _curves(values: Tensor) -> Tensor:
    """For two rows of values, the tables (2, 4096) over 0 to 4 that take their quantiles to the mean of both."""
    knots = np.quantile(values.cpu().numpy(), QUANTILES, axis=1).T
    knots = np.column_stack([np.zeros(2), knots, 4 * knots[:, -1]])
    return values.new_tensor(np.array([np.interp(np.arange(4096) / 1024, own, knots.mean(0)) for own in knots]))


def _through(curves: Tensor, images: Tensor) -> Tensor:
    entries = images.mul(1024).add_(0.5).clamp_(0, 4095).long().flatten(2)
    return curves[:, None].expand(-1, entries.shape[1], -1).gather(2, entries).view(images.shape)
