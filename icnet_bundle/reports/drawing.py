"""Slices through images as Pillow pictures."""

import numpy as np
import PIL.Image
import torch
from PIL import ImageFont

from ..geometry import Grid, Image, regrid
from ..preprocessing.intensity import thinned

# Each plane's rightward and upward world axes. The person's left is on the left.
PLANES = {"axial": (0, 1), "coronal": (0, 2), "sagittal": (1, 2)}
SAGITTAL_OFFSET = 0.06


def plane_grid(plane: str, centre: np.ndarray, axes: np.ndarray, side_mm: float, pixels: int) -> Grid:
    """A square slice, (rows, columns, 1), around a world point. `axes` has right, front and top as its columns."""
    right, up = (axes[:, axis] for axis in PLANES[plane])
    if plane == "sagittal":  # the midline itself shows little but the falx
        centre = centre + axes[:, 0] * side_mm * SAGITTAL_OFFSET
    return Grid.around(
        centre, (pixels, pixels, 1), np.column_stack([-up, right, np.cross(right, up)]) * side_mm / pixels
    )


def slice_of(image: Image, plane: Grid) -> np.ndarray:
    """An (X, Y, Z) image's values on a plane, (rows, columns)."""
    return regrid(image, plane)[..., 0].cpu().numpy()


def grey_range(image: Image) -> tuple[float, float]:
    """The values to show as black and white."""
    low, high = np.percentile(thinned(image.data).to(torch.float32).cpu().numpy(), [0.5, 99.5])
    return float(low), float(high if high > low else low + 1)


def grey(values: np.ndarray, black: float, white: float) -> np.ndarray:
    """(rows, columns) as RGB bytes."""
    levels = ((values - black) / (white - black)).clip(0, 1) * 255
    return np.dstack([levels.astype(np.uint8)] * 3)


def outline(regions: np.ndarray) -> np.ndarray:
    """The pixels at which a mask or a label picture changes."""
    edges = np.zeros(regions.shape, bool)
    edges[1:] |= regions[1:] != regions[:-1]
    edges[:, 1:] |= regions[:, 1:] != regions[:, :-1]
    return edges


def painted(rgb: np.ndarray, where: np.ndarray, colour: tuple[int, int, int], opacity: float = 1.0) -> np.ndarray:
    """A copy of an RGB picture with some pixels coloured."""
    copy, under = rgb.astype(np.uint8), rgb[at := np.nonzero(where)]
    copy[at] = under + opacity * (np.array(colour) - under)
    return copy


def font(size: int) -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    return ImageFont.load_default(size)


def mosaic(rows: list[list[np.ndarray]]) -> PIL.Image.Image:
    """RGB tiles of one size, side by side."""
    return PIL.Image.fromarray(np.vstack([np.hstack(row) for row in rows]))
