"""The `longitudinal` command: one person's visits in a space of their own, and the change between them."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import torch

from ..datasets import ScanRecord
from ..datasets.lists import LIST_ENDINGS
from ..datasets.matching import match_files
from ..distributed import own_share, rank, wait_for_all
from ..errors import InputError
from ..geometry import Image, apply_matrix, dilate, regrid
from ..geometry.precision import full_precision
from ..geometry.sampling import Interpolator
from ..io import ImageSource, read_labels, write_image
from ..io.files import PathLike, absolute, as_path, json_digest
from ..io.links import side_of
from ..registration import Registrar
from ..transforms import Side
from ..transforms.sides import likeness
from .averaging import (
    INTERPOLATION_BLUR,
    ExactSum,
    mean_shown,
    sharpened,
    shown_by,
    stripped,
    upright_grid,
    usual_spacing,
)
from .group import Group
from .label_volumes import VOLUMES, LabelIndex, write_volumes
from .meeting import check_side
from .outcome import Outcome, worst_status
from .visits import PAIR_STAGES, PersonSpace

CHANGE_MASK = "change_mask.nii.gz"
# Labels of the cortex, and of the fluid on it, reach this far past a template's outline.
RIM_VOXELS = 3


def longitudinal(
    scans: PathLike | Sequence[PathLike],
    output: PathLike,
    *,
    labels: ImageSource | None = None,
    smoothness: float = 1.0,
    spacing: float | None = None,
    moving_mask: PathLike | None = None,
    moving_lesion: PathLike | None = None,
    device: str | None = None,
    overwrite: bool = False,
) -> Outcome:
    """Writes the person's `template.nii.gz`, a batch of the visits onto it, and a map of change for each later visit.

    A map holds the natural logarithm of the local volume at that visit over the volume at the first. Apart from that,
    the order of the scans has no effect.

    Args:
        scans, moving_mask, moving_lesion: as for `batch`.
        labels: a label map on the first scan. `volumes.csv` then gives each label's volume at each visit.
        spacing: the size of the template's voxels in mm. By default it is the scans' median.
        overwrite: replaces the results of other scans or settings.
    """
    registrar = Registrar(device=device, smoothness=smoothness, stages=PAIR_STAGES)
    group = Group(scans, output, registrar, moving_mask, moving_lesion)
    listed = {scan.person for scan in group.scans if scan.person}
    people = sorted(listed or {scan.person for scan in group.named if scan.person.startswith("sub-")})
    if len(people) > 1:
        raise InputError(f"{people[0]} and {people[1]}: are two people; give the visits of one")
    on_first = None if labels is None else LabelIndex(_on_first_scan(labels, group.named))
    group.inputs.append(labels)
    first, *later = group.named
    source = as_path(str(group.inputs[0]))
    if absolute(source) != first.image and source.suffix.lower() not in LIST_ENDINGS:
        group.notes.append(
            f"{first.image}: comes first by name, so it is the baseline; for another, give the scans in their order"
        )
    names = {scan.image: f"change_{first.id}_to_{scan.id}"[-230:] + ".nii.gz" for scan in later}
    with group.held(
        ["longitudinal", spacing], overwrite, [*names.values(), CHANGE_MASK, *[VOLUMES] * (labels is not None)]
    ):
        space = PersonSpace(group)
        if is_new := not group.has(_average_name(space)):
            _store_average(space, spacing)
        template = group.load_image(_average_name(space))
        outcome = group.finish(template, Registrar(device=device, smoothness=smoothness, stages=[space]), is_new)
        if rank() != 0:
            return outcome
        files, notes = _write_change(space, template, names, on_first)
    return replace(
        outcome,
        summary=f"Baseline: {first.id}\nWrote {', '.join(map(str, files))}\n" * bool(files) + outcome.summary,
        files=[*outcome.files, *files],
        status=worst_status([outcome.status, "suspect" if space.reasons else "ok"]),
        reasons=[*outcome.reasons, *space.reasons],
        notes=[*outcome.notes, *space.notes, *notes],
    )


def _on_first_scan(source: ImageSource, scans: list[ScanRecord]) -> Image:
    """The labels in their right place. Those that rather belong to another visit are refused."""
    labels, first, others = read_labels(source), side_of(scans[0].image), {}
    path, remedy = absolute(Path(labels.name)), "give the labelled scan first"
    if any(scan.image == path for scan in scans):
        raise InputError(f"{labels.name}: is also given as a visit; name the visits one by one")
    for scan in scans[1:]:
        with suppress(InputError):
            others[scan.id] = side_of(scan.image)
    if (correction := first.correction(Side(labels.grid, labels.name, qform=labels.qform))) is not None:
        labels = replace(labels, grid=labels.grid.moved(correction))
    check_side(side := Side(labels.grid, labels.name), first, list(others.values()), remedy)
    owners: dict[str, Path] = {}
    with suppress(InputError):  # A name that fits several visits says nothing.
        owners = match_files([path], {scan.id: scan.image for scan in scans})[0]
    # Visits of one protocol may share a grid, and then only the name tells.
    for name in owners.keys() & others.keys():
        if likeness(side, others[name]) == likeness(side, first):
            raise InputError(f"{labels.name}: is named like {name}, but the first scan is {scans[0].id}; {remedy}")
    return labels


def _average_name(space: PersonSpace) -> str:
    """It depends on the visits, since one whose registration failed may join them in a later run."""
    return f"average-{json_digest([space.group.keys[visit.image] for visit in space.visits])}"


@full_precision()
def _store_average(space: PersonSpace, spacing: float | None) -> None:
    """The template, and where every visit can be trusted."""
    group, count = space.group, len(space.visits)
    volumes = [side_of(visit.image).grid.voxel_volume for visit in space.visits]
    grid = upright_grid(space.grid.corners, spacing or usual_spacing(volumes))
    shown = ExactSum(3, *grid.shape)
    for visit in own_share(space.visits):
        shown.add(shown_by(group.prepared(visit), space.forwards[visit], grid))
    total = shown.total()
    tissue, share = mean_shown(total, count)
    if rank() == 0:
        values, trusted = stripped(sharpened(tissue, INTERPOLATION_BLUR), share), total[2] > count - 0.5
        group.store(_average_name(space), values=values.numpy(), trusted=trusted.numpy(), affine=grid.affine)
    wait_for_all()


def _write_change(
    space: PersonSpace, template: Image, names: dict[Path, str], labels: LabelIndex | None
) -> tuple[list[Path], list[str]]:
    """`names` are those of the later visits' maps. Gives the files, and notes."""
    group, grid = space.group, replace(template.grid, space="template")
    first, *later = group.scans
    if first not in space.visits:
        return [], [f"{first.image}: is the baseline and has no result, so no change is written; give another first"]
    brain, trusted = template.data > 0, group.load_image(_average_name(space), "trusted").data
    files = [group.folder / CHANGE_MASK]
    write_image(files[0], Image(brain & trusted, grid))
    for visit in filter(space.visits.__contains__, later):
        change = regrid(Image(space.ratio(first, visit).data.log(), space.grid), grid, extend=True)
        files.append(group.folder / names[visit.image])
        write_image(files[-1], Image(change * (brain & trusted), grid))
    if labels is None:
        return files, []
    landed = space.forwards[first].inverted()(labels.points)
    shown = labels.means(_at(Image((dilate(brain, RIM_VOXELS) & trusted).float(), grid), landed)) > 0.5
    rows = labels.rows(group.named[0].id, torch.ones(len(shown)), torch.ones_like(shown))
    for visit, named in zip(later, group.named[1:], strict=True):
        if visit in space.visits:
            rows += labels.rows(named.id, labels.means(_at(space.ratio(first, visit), landed)), shown)
    notes = labels.notes(~shown, "lie mostly in a lesion, or outside the brain that every visit shows")
    return [*files, write_volumes(group.folder, rows)], notes


def _at(image: Image, points: torch.Tensor) -> torch.Tensor:
    return Interpolator(image.data[None])(apply_matrix(image.grid.to_voxel, points))[0]
