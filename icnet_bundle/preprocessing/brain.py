"""Finding the brain and its pose in a scan of any position, contrast and coverage."""

import threading
import zlib
from dataclasses import dataclass, replace
from functools import cache
from itertools import permutations, product

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

from ..geometry import Grid, Image, dilate, regrid
from ..geometry.grid import lattice, nearest_rotation
from ..geometry.precision import full_precision
from ..geometry.regridding import block_average
from ..io import bundle_file
from ..networks.locator import SPACING_MM, BrainLocator
from ..networks.weights import for_inference, load_weights
from .intensity import normalise, thinned, tissue_level, zero_background

VIEW_SHAPE = (40, 48, 40)
LARGEST_VIEW = 96
LEAST_VOLUME_ML = 200.0
CLEAR_MISFIT_MM, WORST_MISFIT_MM = 2.2, 7.0  # an ordinary head fits within 1.5 mm
CLEARLY_BETTER = 0.7
SIZE_RANGE = (0.6, 1.6)
SIZE_PRIOR_MM = 8.0
STRIPPED_SURROUNDINGS = 0.06
BRAIN_ML, HEAD_TO_BRAIN = 1300.0, 1.35  # The second is a ratio of widths.
_BUILDING = threading.Lock()  # Two threads that build a network at once would disturb the random state.


@dataclass(frozen=True, eq=False)
class Brain:
    """What the locator saw in a scan.

    Attributes:
        mask: the probability of being intracranial, on a 5 mm grid.
        to_standard: the matrix from the scan's world to a standard brain (RAS mm from its centre).
        misfit_mm: how far the voxels' own estimates lie from that matrix. Infinite if it can't be a brain's.
        stripped: whether there is no signal around the brain.
    """

    mask: Image
    to_standard: np.ndarray
    misfit_mm: float
    stripped: bool

    @property
    def found(self) -> bool:
        return self.misfit_mm < WORST_MISFIT_MM

    @property
    def is_clear(self) -> bool:
        """Whether every part lies where a human brain has it."""
        return self.misfit_mm < CLEAR_MISFIT_MM

    @property
    def size(self) -> float:
        """Its width as a multiple of the standard brain's."""
        return float(np.linalg.det(self.to_standard) ** (-1 / 3))

    @property
    def axes(self) -> np.ndarray:
        """The head's right, anterior and superior directions in the world, as columns."""
        return nearest_rotation(self.to_standard[:3, :3]).T


def find_brain(image: Image) -> Brain:
    """Locates the brain in an image as it was read."""
    return locate(Image(zero_background(image.data), image.grid))


@full_precision()
def locate(image: Image) -> Brain:
    """Locates the brain in an image whose background is zero."""
    own = image
    image = block_average(image, image.grid.with_spacing(SPACING_MM))
    brain = _look_closer(image, _survey(image, np.eye(3)))
    if brain.is_clear:
        return brain
    # An infant's head, or one whose header has the wrong units, is found once it has an adult's size.
    sizes = [size for size in size_as_brain(own) / np.array([1, HEAD_TO_BRAIN]) if not 0.8 < size < 1.25]
    resized = min([brain, *(_look_resized(own, size) for size in sizes)], key=lambda seen: seen.misfit_mm)
    if resized.is_clear:
        return resized
    # The locator knows heads within 60 degrees of upright, and some quarter turn brings any head that close.
    surveys = sorted((_survey(image, axes) for axes in quarter_turns()[1:]), key=lambda seen: seen.misfit_mm)
    turned = min((_look_closer(image, seen) for seen in surveys[:3]), key=lambda seen: seen.misfit_mm)
    # A thin slab fits nearly as well in several poses, and most heads are upright.
    return turned if turned.misfit_mm < CLEARLY_BETTER * brain.misfit_mm else brain


def size_as_brain(image: Image) -> float:
    """How wide the signal in an image whose background is zero would be as a stripped brain, next to an adult's."""
    values = thinned(image.data)
    share = float((values > 0.2 * tissue_level(values)).double().mean())
    return image.grid.side_mm * (max(share, 1e-3) / BRAIN_ML / 1000) ** (1 / 3)


def _look_resized(image: Image, size: float) -> Brain:
    scaling = np.diag([1 / size] * 3 + [1])
    image = Image(image.data, image.grid.moved(scaling))
    image = block_average(image, image.grid.with_spacing(SPACING_MM))
    seen = _look_closer(image, _survey(image, np.eye(3)))
    mask = Image(seen.mask.data, seen.mask.grid.moved(np.linalg.inv(scaling)))
    return replace(seen, mask=mask, to_standard=seen.to_standard @ scaling)


def _survey(image: Image, axes: np.ndarray) -> Brain:
    extent = np.ptp(image.grid.corners @ axes, axis=0) / SPACING_MM
    shape = (np.ceil(extent / 8) * 8).clip(VIEW_SHAPE[0], LARGEST_VIEW)
    return _look(image, Grid.around(image.grid.centre, shape, axes * SPACING_MM))


def _look_closer(image: Image, brain: Brain) -> Brain:
    """Looks again with the head upright and centred, where the locator is at its best."""
    if brain.misfit_mm == np.inf:
        return brain
    from_standard = np.linalg.inv(brain.to_standard)
    size = np.cbrt(np.linalg.det(from_standard)).clip(0.75, 1.15)
    return _look(image, Grid.around(from_standard[:3, 3], VIEW_SHAPE, brain.axes * SPACING_MM * size))


def _look(image: Image, view: Grid) -> Brain:
    values = normalise(regrid(image, view), "tissue")
    logit, positions = shipped_network(BrainLocator, "locator", values.device)(values[None, None])
    inside = logit[0, 0].sigmoid()
    around = dilate(inside > 0.5, 3) & ~dilate(inside > 0.5, 1)
    stripped = float(values[around].sum()) <= STRIPPED_SURROUNDINGS * int(around.sum())
    half = view.with_spacing(2 * view.spacing)
    share = F.avg_pool3d(inside[None], 2).flatten().cpu()
    sure = share > 0.5
    to_standard, misfit = np.eye(4), np.inf
    if int(sure.sum()) * half.voxel_volume / 1000 > LEAST_VOLUME_ML:
        world = lattice(half.affine, half.shape, sure.device).flatten(1)[:, sure].T.double().numpy()
        to_standard, misfit = _fit(world, positions[0].flatten(1).cpu()[:, sure].T.double().numpy())
    return Brain(Image(inside, view), to_standard, misfit, stripped)


def _fit(world: np.ndarray, standard: np.ndarray) -> tuple[np.ndarray, float]:
    """The matrix that takes points (N, 3) to their standard positions, and its median miss."""
    weights, matrix = np.ones(len(world)), np.eye(4)
    for _ in range(4):
        centre, target = np.average(world, 0, weights), np.average(standard, 0, weights)
        weighted = (world - centre) * (weights / weights.sum())[:, None]
        spread, covariance = weighted.T @ (world - centre), (standard - target).T @ weighted
        # Across a thin slab the points say little, so there the fit leans towards a pure turn.
        prior = SIZE_PRIOR_MM**2
        matrix[:3, :3] = (covariance + prior * nearest_rotation(covariance)) @ np.linalg.inv(spread + prior * np.eye(3))
        matrix[:3, 3] = target - matrix[:3, :3] @ centre
        misses = np.linalg.norm(world @ matrix[:3, :3].T + matrix[:3, 3] - standard, axis=1)
        weights = 1 / (1 + (misses / (2 * np.median(misses))) ** 2)
    sizes = np.linalg.svd(matrix[:3, :3], compute_uv=False)
    plausible = np.linalg.det(matrix) > 0 and SIZE_RANGE[0] < sizes.min() and sizes.max() < SIZE_RANGE[1]
    return matrix, float(np.median(misses)) if plausible else np.inf


def quarter_turns() -> list[np.ndarray]:
    """The 24 turns (3x3) of a cube onto itself, starting with none."""
    turns = [np.eye(3)[list(order)] * signs for order in permutations(range(3)) for signs in product((1, -1), repeat=3)]
    return [turn for turn in turns if np.linalg.det(turn) > 0]


@cache
def shipped_network(kind: type[nn.Module], name: str, device: torch.device) -> nn.Module:
    """The locator or the examiner, with its weights."""
    with _BUILDING, torch.random.fork_rng([]):
        return for_inference(load_weights(kind(), bundle_file(f"models/{name}.pt")), device)


@cache
def shipped_checksum() -> str:
    """Of the weights of both."""
    weights = b"".join(bundle_file(f"models/{name}.pt").read_bytes() for name in ("locator", "examiner"))
    return f"{zlib.crc32(weights):08x}"
