"""The picture that shows at a glance whether a registration worked, and whether its field is believable."""

import textwrap
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image
import torch
from PIL import ImageDraw
from torch import Tensor

from ..geometry import Grid, Image
from ..geometry.grid import lattice
from ..geometry.precision import full_precision
from ..preprocessing.scan import FAINTEST_TISSUE, Scan
from ..transforms import DisplacementField
from .drawing import PLANES, font, grey, grey_range, outline, painted, plane_grid, slice_of

TILE, LINE = 300, 24
CYAN, ORANGE, YELLOW, RED, BLUE = (0, 220, 255), (255, 140, 0), (255, 230, 80), (215, 40, 40), (40, 90, 215)
BANNERS = {"ok": (20, 110, 60), "suspect": (185, 30, 30)}
GRID_LINES = 28
# Each column's plane, and its distance from the brain's centre as a share of the brain's size.
SLICES = (("axial", -0.18), ("axial", 0.04), ("axial", 0.24), ("coronal", -0.18), ("coronal", 0.12), ("sagittal", 0.0))


@full_precision()
def draw_qc(
    fixed: Scan,
    moving: Scan,
    warped: Image,
    deformation: tuple[DisplacementField, Tensor] | None,
    report: dict[str, Any],
) -> PIL.Image.Image:
    """Six slices of the fixed and the warped scan under the verdict, with the forward field and Jacobian if given."""
    planes, brain = _planes(fixed), _planes(moving)
    tissue = [slice_of(fixed.tissue, plane) for plane in planes]
    fixed_values, warped_values = ([slice_of(image, plane) for plane in planes] for image in (fixed.image, warped))
    fixed_greys, moving_greys = _greys(fixed.image, fixed_values, tissue), _greys(moving.image, warped_values, tissue)
    after = [grey(values, *moving_greys) for values in warped_values]
    edges = [outline(one > FAINTEST_TISSUE) | outline(one > _white_matter_level(one)) for one in tissue]
    rows = {
        "Moving, before registration. Cyan encloses the part that was used.": [
            painted(grey(slice_of(moving.image, plane), *moving_greys), _used(moving, plane), CYAN) for plane in brain
        ],
        "Fixed. Cyan encloses the part that was used.": [
            painted(grey(values, *fixed_greys), outline(one > FAINTEST_TISSUE), CYAN, 0.6)
            for values, one in zip(fixed_values, tissue, strict=True)
        ],
        "Moving, after registration. It should still look like a brain, with open sulci.": after,
        "The same, under the fixed scan's edges in orange.": [
            painted(tile, lines, ORANGE, 0.8) for tile, lines in zip(after, edges, strict=True)
        ],
    }
    if deformation:
        forward, jacobian = deformation[0], Image(deformation[1], deformation[0].grid)
        rows["The deformation without the affine. Blue is a third of the volume, and red three times."] = [
            painted(
                _jacobian_colours(slice_of(jacobian, plane) / np.linalg.det(forward.linear), one > FAINTEST_TISSUE),
                _grid_lines(forward, plane),
                (90, 90, 90),
                0.5,
            )
            for plane, one in zip(planes, tissue, strict=True)
        ]
    return _captioned(rows, report)


def _planes(scan: Scan) -> list[Grid]:
    """The `SLICES` through a scan's upright brain."""
    box = scan.box
    axes, planes = box.affine[:3, :3] / box.spacing, []
    for name, share in SLICES:
        (normal,) = set(range(3)) - set(PLANES[name])
        centre = box.centre + axes[:, normal] * box.extent[normal] * share
        planes.append(plane_grid(name, centre, axes, 1.1 * float(box.extent.max()), TILE))
    return planes


def _greys(image: Image, slices: list[np.ndarray], tissue: list[np.ndarray]) -> tuple[float, float]:
    """Scalp and bone are far brighter than brain, so the range is set by what lies on the fixed tissue."""
    inside = np.concatenate([values[one > 0.3] for values, one in zip(slices, tissue, strict=True)])
    if not inside.size or not np.ptp(inside):
        return grey_range(image)
    dark, middle, bright = np.percentile(inside, [2, 50, 98])
    return max(grey_range(image)[0], dark - 0.7 * (middle - dark)), bright + 0.15 * (bright - dark) + 1e-9


def _used(scan: Scan, plane: Grid) -> np.ndarray:
    return outline(slice_of(scan.tissue, plane) > FAINTEST_TISSUE)


def _white_matter_level(tissue: np.ndarray) -> float:
    bright = tissue[tissue > 0.3]
    return float(np.percentile(bright, [20, 90]).mean()) if bright.size else np.inf


def _grid_lines(forward: DisplacementField, plane: Grid) -> np.ndarray:
    """A square grid on the affinely aligned moving image, as the deformation carries it onto the plane."""
    moved = forward(lattice(plane.affine, plane.shape, torch.device("cpu"))).flatten(1).numpy()
    back = plane.to_voxel @ np.linalg.inv(forward.linear)
    cells = np.floor((back[:2, :3] @ moved + back[:2, 3:] + 0.5) * GRID_LINES / TILE).reshape(2, TILE, TILE)
    return outline(cells[0]) | outline(cells[1])


def _jacobian_colours(determinant: np.ndarray, inside: np.ndarray) -> np.ndarray:
    level = (np.log(determinant[inside].clip(1e-3)) / np.log(3)).clip(-1, 1)[:, None]
    colours = np.zeros((*inside.shape, 3), np.uint8)
    colours[inside] = 245 + np.abs(level) * (np.where(level > 0, RED, BLUE) - 245)
    return colours


def _captioned(rows: dict[str, list[np.ndarray]], report: dict[str, Any]) -> PIL.Image.Image:
    similarity, names = report["similarity"], report["inputs"]
    lines = [
        f"{report['status'].upper()}:  {Path(names['moving']).name}  onto  {Path(names['fixed']).name}",
        *(line for reason in report["reasons"] for line in textwrap.wrap(reason, 190)),
        f"Similarity {similarity['before']:.2f} as placed, {similarity['affine']:.2f} after the affine, "
        f"{similarity['after']:.2f} at the end.   Folded voxels: {report['folded_voxels']}.   "
        f"Round trip: {report['round_trip_mm']:.3f} mm."
        + "   The scans show one person."
        * bool(report["decisions"].get("one_person")),
    ]
    banner = LINE * len(lines) + 12
    page = PIL.Image.new("RGB", (TILE * len(SLICES), banner + (LINE + TILE) * len(rows)))
    pen = ImageDraw.Draw(page)
    pen.rectangle((0, 0, page.width, banner), BANNERS[report["status"]])
    for number, line in enumerate(lines):
        pen.text((10, 5 + number * LINE), line, font=font(17 if number else 20))
    for number, (title, tiles) in enumerate(rows.items()):
        top = banner + number * (LINE + TILE)
        page.paste(PIL.Image.fromarray(np.hstack(tiles)), (0, top + LINE))
        pen.text((10, top + 4), title, font=font(16))
    for column, (name, _) in enumerate(SLICES):
        pen.text((column * TILE + 4, banner + LINE + TILE // 2), "P" if name == "sagittal" else "L", font=font(16))
    return page
