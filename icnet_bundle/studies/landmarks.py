"""Landmarks from atlases, as in the ICNet paper: each atlas's points are carried to the scan and averaged."""

from pathlib import Path

import numpy as np

from ..errors import InputError
from ..io import ImageSource, Points, check_output, read_image, read_points, write_points
from ..io.files import PathLike
from ..io.points import NAME_COLUMNS, check_points_ending
from ..registration import Model, Registrar
from .atlases import Atlases, Panel
from .fusion import average_points
from .outcome import Outcome, progress


def landmarks(
    image: ImageSource,
    atlases: Atlases,
    output: PathLike,
    *,
    preset: str = "default",
    model: str | Path | Model = "default",
    device: str | None = None,
) -> Outcome:
    """Writes the mean of the atlases' points on `image`, and their spread: the RMS distance in mm to that mean.

    Args:
        atlases: a folder with `images/` and `landmarks/`, or some of its cases. Points are matched by name.
        output: a CSV file, which gets the column `spread_mm`, or Slicer markups, whose descriptions give the spread.
    """
    panel: Panel[np.ndarray] = Panel(atlases, "landmarks")
    output = check_output(output, [image, *panel.files])
    check_points_ending(output)
    marked = [read_points(path) for _, path in panel.atlases]
    positions = [_in_order_of(marked[0], points) for points in marked]
    target, registrar = read_image(image), Registrar(preset=preset, model=model, device=device)
    for (case, _), points in progress(list(zip(panel.atlases, positions, strict=True)), "atlas"):
        # With the atlas fixed, the forward mapping carries its points, and no inverse is needed.
        result = registrar(case.image, target)
        panel.hear(case, result.forward.map_points(points, beyond=result.affine), result.status, result.reasons)
    mean, spread = average_points(panel.opinions)
    if output.suffix.lower() == ".csv":
        found = marked[0].at(mean).with_column("spread_mm", [f"{mm:.3f}" for mm in spread])
    else:
        found = Points(mean, (("label", marked[0].names), ("description", [f"spread {mm:.2f} mm" for mm in spread])))
    write_points(output, found)
    return panel.outcome([output], target.notes)


def _in_order_of(first: Points, other: Points) -> np.ndarray:
    """`other`'s positions, under a naming that both files share, or in their own order if either names nothing."""
    namings = [[cells for key in NAME_COLUMNS if (cells := points.column(key))] for points in (first, other)]
    for wanted in namings[0]:
        for names in namings[1]:
            if len(set(names)) == len(names) and sorted(names) == sorted(wanted):
                return other.positions[[names.index(name) for name in wanted]]
    if len(other.positions) == len(first.positions) and (not all(namings) or other.names == first.names):
        return other.positions
    odd = sorted(set(first.names) ^ set(other.names))
    raise InputError(f"{other.name}: does not list the same points as {first.name} ({', '.join(odd[:5]) or 'repeats'})")
