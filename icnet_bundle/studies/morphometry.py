"""The `morphometry` command: a batch's maps of local volume, ready for statistics."""

import os
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch
from torch import Tensor

from ..datasets.matching import match_files
from ..datasets.sources import list_collection
from ..distributed import gathered, own_share, rank
from ..errors import InputError
from ..geometry import Grid, Image, dilate, regrid
from ..io import ImageSource, check_output, read_labels, read_mask, write_image, write_json, write_table
from ..io.batches import Manifest, Record, is_batch
from ..io.files import PathLike, as_path, writing
from ..io.images import IMAGE_ENDINGS, as_intensities, load_frames, open_volume, without_shear
from ..io.results import BRAIN_MASK
from ..preprocessing import Scan
from ..preprocessing.scan import FAINTEST_TISSUE
from ..transforms import Link, Side, resample
from .averaging import over_processes
from .batch_job import cause_of, together
from .group import TEMPLATE
from .label_volumes import VOLUMES, LabelIndex, Row, write_volumes
from .outcome import Outcome, progress, worst_status
from .recognition import changed_notes, reopened, twin_notes
from .route import Route
from .volumes import check_fwhm, smoothed

MAPS, SCANS, IMAGES = "maps", "scans.csv", ("mean.nii.gz", "deviation.nii.gz", "mask.nii.gz")
MARK = ".icnet-morphometry.json"
# Where the mean of a tissue is below this share of its highest value, the maps hold only the tails of the smoothing.
LEAST_TISSUE = 0.1
# A scan must show this share of a label for it to have a volume, and of the brain for there to be no note.
LEAST_SHOWN = 0.9
# Resampling lets a map of shares overshoot 1, but not by this much.
HIGHEST_SHARE = 1.5


def morphometry(
    batch: PathLike,
    output: PathLike,
    *,
    image: PathLike | None = None,
    labels: ImageSource | None = None,
    fwhm: float | None = None,
    spacing: float | None = None,
    mask: ImageSource | None = None,
    nonlinear_only: bool = False,
) -> Outcome:
    """Writes `maps/<id>.nii.gz` for each scan of a batch, their mean, deviation and analysis mask, and `scans.csv`.

    The mask is the part of the template's brain that every scan shows. Suspect scans get a map, but shape none of
    the three.

    Args:
        image: a folder or glob of tissue maps that are named like the scans. The maps are then those, modulated.
            Otherwise they are log Jacobians, which are zero outside the brain.
        labels: an atlas on the template. `volumes.csv` then gives each label's volume in each scan, or with `image`
            that of the tissue in it. Neither `fwhm` nor `nonlinear_only` changes it.
        fwhm: smooths the maps by a Gaussian with this full width at half maximum, in mm.
        spacing: the size of the maps' voxels, in mm.
        mask: takes the place of the template's brain.
        nonlinear_only: leaves the affine's change of volume out of the maps.
    """
    folder, output = as_path(batch), as_path(output)
    if not is_batch(folder):
        raise InputError(f"{folder}: is not a batch; give the output folder of icnet batch or icnet template")
    manifest = Manifest.read(folder)
    records = [Record.read(folder, manifest, scan) for scan in manifest.scans]
    if not (usable := [record for record in records if record.status in ("ok", "suspect")]):
        raise InputError(f"{folder}: holds no finished result; run the batch first")
    tissues = None if image is None else _tissue_maps(image, manifest)
    route, back = (Route(folder / usable[0].id, inverse=inverse) for inverse in (False, True))
    inputs = [
        labels,
        mask,
        *manifest.paths.values(),
        *(tissues or {}).values(),
        *route.links[0].report.get("files", {}).values(),
    ]
    _check_outputs(output, manifest, inputs)
    grid = route.grid(spacing=spacing)
    check_fwhm(fwhm, grid)
    notes = manifest.notes(folder) + twin_notes({record.id: record.identity["moving"] for record in usable})
    atlas = None if labels is None else LabelIndex(_on_template(read_labels(labels), back, notes))
    brain = _template_brain(folder, route.links[0]) if mask is None else _on_template(read_mask(mask), back, notes)
    study = _Study(folder, output, regrid(brain, grid, average=True) > 0.5, grid, tissues, atlas, fwhm, nonlinear_only)
    with together():
        write_json(output / MARK, {"batch": str(folder)})
        with writing(output):  # If this run is stopped, they must not vouch for a mixture of old and new maps.
            for name in (*IMAGES, SCANS, VOLUMES):
                (output / name).unlink(missing_ok=True)
        measured = gathered([study.measure(record) for record in progress(own_share(records), "scan", rank())])
        sums = over_processes(study.sums)
        if rank() != 0:
            return Outcome("")
        notes += [note for one in usable for note in changed_notes(Path(manifest.sources[one.id]), folder / one.id)]
        return study.conclude(measured, sums, notes)


def _tissue_maps(source: PathLike, manifest: Manifest) -> dict[str, Path]:
    if (files := list_collection(source, IMAGE_ENDINGS)) is None:
        raise InputError(f"{source}: is one image; give a folder or glob with a tissue map for each scan")
    if not (found := match_files(files, manifest.paths)[0]):
        raise InputError(f"{source}: no file is named like any scan of the batch, such as {manifest.scans[0]}")
    return found


def _read_tissue(path: Path) -> Image:
    volume = open_volume(path)
    if volume.frames > 1:
        raise InputError(f"{path}: has several frames; give one tissue at a time")
    tissue = as_intensities(load_frames(volume)[0], volume)
    if (highest := float(tissue.data.max())) > HIGHEST_SHARE:
        note = f"{path}: reaches {highest:g}, but only a map from 0 to 1 gives a tissue's volume in cubic mm"
        return replace(tissue, notes=(*tissue.notes, note))
    return tissue


def _check_outputs(output: Path, manifest: Manifest, inputs: list) -> None:
    if is_batch(output):
        raise InputError(f"{output}: is a batch; choose another output")
    taken = {os.path.realpath(one) for one in inputs if isinstance(one, str | os.PathLike)}
    for name in (*IMAGES, SCANS, VOLUMES, *(f"{MAPS}/{scan}.nii.gz" for scan in manifest.scans)):
        if os.path.realpath(path := check_output(output / name)) in taken:
            raise InputError(f"{path}: is an input and would be overwritten; choose another output")
        if path.exists() and not (output / MARK).exists():
            raise InputError(f"{path}: already exists, and is not from icnet morphometry; choose another output")


def _on_template(image: Image, back: Route, notes: list[str]) -> Image:
    """The image in its right place, for a route that starts on the template. It adds to `notes`."""
    try:
        correction, remarks = back.admit(Side(image.grid, image.name, qform=image.qform))
    except InputError:
        raise InputError(f"{image.name}: does not lie in the space of the batch's template") from None
    notes += remarks
    return without_shear(replace(image, grid=image.grid.moved(correction)))


def _template_brain(folder: Path, link: Link) -> Image:
    from scipy import ndimage

    assert link.fixed is not None
    if not (template := reopened(link.fixed) or reopened(replace(link.fixed, name=str(folder / TEMPLATE)))):
        raise InputError(f"{link.fixed.name}: the batch's template has moved or changed; give its brain as --mask")
    tissue = Scan.prepare(template).tissue
    return Image(torch.from_numpy(ndimage.binary_fill_holes(tissue.data > FAINTEST_TISSUE)), tissue.grid)


@dataclass(frozen=True)
class _Measured:
    """One scan's part of the tables."""

    id: str
    status: str
    reasons: list[str]
    notes: list[str] = field(default_factory=list)
    intracranial_mm3: int | None = None
    rows: list[Row] = field(default_factory=list)


@dataclass
class _Study:
    """`sums` are of the sound scans' maps, their squares, and where they show the brain."""

    folder: Path
    output: Path
    brain: Tensor
    grid: Grid
    tissues: dict[str, Path] | None
    atlas: LabelIndex | None
    fwhm: float | None
    nonlinear_only: bool

    def __post_init__(self) -> None:
        self.sums = torch.zeros(3, *self.grid.shape, dtype=torch.float64)

    def measure(self, record: Record) -> _Measured:
        path = self.output / MAPS / f"{record.id}.nii.gz"
        try:
            record.check_usable(self.folder)
            return self._measure(record, path)
        except Exception as error:  # Whatever one scan does, the others go on.
            path.unlink(missing_ok=True)  # An earlier run's map must not pass for this one's.
            return _Measured(record.id, "failed", [cause_of(error, self.folder / record.id)])

    def _measure(self, record: Record, path: Path) -> _Measured:
        if self.tissues is not None and record.id not in self.tissues:
            raise InputError(f"{record.id}: no tissue map is named like this scan")
        tissue = None if self.tissues is None else _read_tissue(self.tissues[record.id])
        route, (inside, volume) = Route(self.folder / record.id), self._skull(record)
        shown = self.brain & (resample(inside, route.for_images, self.grid, "nearest").data)
        if tissue is None:
            made = route.jacobian(reference=Image(shown, self.grid), log=True, nonlinear_only=self.nonlinear_only)
            # Around the brain the field is only continued, so nothing from there may be smoothed in.
            total, weight = smoothed(torch.stack([made.data * shown, shown.float()]), self.grid, self.fwhm)
            values = torch.where(shown, total / weight, 0)
        else:
            made = route.modulated(tissue, reference=Image(shown, self.grid), nonlinear_only=self.nonlinear_only)
            values = smoothed(made.data, self.grid, self.fwhm)
        notes, rows = list(made.notes), []
        if (share := float(shown.sum() / self.brain.sum())) < LEAST_SHOWN:
            notes.append(f"{record.id}: shows only {share:.0%} of the brain, and the analysis mask keeps to that")
        if atlas := self.atlas:
            amounts = route.passage(tissue or inside, atlas.grid).amounts(route.for_points, False)
            seen = resample(inside, route.for_images, atlas.grid, "nearest").data
            whole = atlas.means(seen[atlas.inside]) >= LEAST_SHOWN
            rows = atlas.rows(record.id, atlas.means(next(amounts)[0].transpose(0, 2)[atlas.inside]), whole)
        write_image(path, Image(values, self.grid))
        if record.status == "ok":
            self.sums += torch.stack([values.double(), values.double().square(), shown.double()])
        return _Measured(record.id, record.status, route.reasons, notes, volume, rows)

    def _skull(self, record: Record) -> tuple[Image, int | None]:
        """What a scan shows, on its own grid and with a voxel to spare, and the volume inside its skull."""
        if not (path := self.folder / record.id / BRAIN_MASK).exists():  # A result of the first release has none.
            grid = Route(self.folder / record.id, inverse=True).grid()
            return Image(torch.ones(grid.shape, dtype=torch.bool), grid), None
        mask = read_mask(path)
        return replace(mask, data=dilate(mask.data, 1)), round(int(mask.data.sum()) * mask.grid.voxel_volume)

    def conclude(self, measured: list[_Measured], sums: Tensor, notes: list[str]) -> Outcome:
        maps = {one.id: f"{MAPS}/{one.id}.nii.gz" for one in measured if one.status != "failed"}
        rows = [[one.id, one.status, maps.get(one.id), one.intracranial_mm3] for one in measured]
        write_table(self.output / SCANS, ["scan", "status", "map", "intracranial_mm3"], rows)
        files = [self.output / SCANS]
        notes = [*notes, *dict.fromkeys(note for one in measured for note in one.notes)]
        if count := sum(one.status == "ok" for one in measured):
            mean = sums[0] / count
            deviation = ((sums[1] - count * mean.square()).clamp(min=0) / max(count - 1, 1)).sqrt()
            mask = sums[2] == count
            if self.tissues is not None:
                mask &= mean > LEAST_TISSUE * (mean * mask).max()
            for name, values in zip(IMAGES, (mean * mask, deviation * mask, mask), strict=True):
                write_image(self.output / name, Image(values, self.grid))
                files.append(self.output / name)
        if self.atlas:
            volumes = [row for one in measured for row in one.rows]
            files.append(write_volumes(self.output, volumes))
            blank = torch.tensor([label for _, label, volume in volumes if volume is None], dtype=self.atlas.ids.dtype)
            notes += self.atlas.notes(torch.isin(self.atlas.ids, blank), "a scan does not show whole inside its skull")
        written = [self.output / name for name in maps.values()]
        if others := sorted(set((self.output / MAPS).glob("*.nii.gz")) - set(written)):
            notes.append(f"{others[0]}: is one of {len(others)} files that this run did not write; go by {SCANS}")
        return Outcome(
            f"Wrote {len(maps)} of {len(measured)} maps into {self.output}; the mean and the mask are of {count} scans",
            [*files, *written],
            worst_status(one.status for one in measured),
            [reason for one in measured for reason in one.reasons],
            notes,
        )
