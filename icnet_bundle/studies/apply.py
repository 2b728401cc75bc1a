"""The `apply` command, along one chain of transforms or for each scan of a batch."""

import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from ..datasets.matching import is_named_like, match_files
from ..datasets.naming import stem_of
from ..datasets.sources import list_collection
from ..errors import InputError
from ..io import ImageSource, LinkSource, read_link
from ..io.batches import Manifest, Record
from ..io.files import PathLike, as_path, check_writable
from ..io.images import IMAGE_ENDINGS
from ..io.links import split_options
from ..io.points import POINT_ENDINGS
from ..io.tracts import TRACT_ENDINGS
from .carrying import Request, carry
from .outcome import Outcome, progress, worst_status
from .recognition import changed_notes
from .route import Route, as_list, names_batch, single_link

ENDINGS = {"image": IMAGE_ENDINGS, "points": POINT_ENDINGS, "surface": (".gii",), "tracts": TRACT_ENDINGS}


def apply(
    result: LinkSource | Sequence[LinkSource],
    output: PathLike,
    *,
    image: ImageSource | None = None,
    labels: ImageSource | None = None,
    points: PathLike | None = None,
    surface: PathLike | None = None,
    tracts: PathLike | None = None,
    jacobian: bool = False,
    inverse: bool = False,
    reference: ImageSource | None = None,
    spacing: float | None = None,
    interpolation: str | None = None,
    fill: float | None = None,
    no_antialias: bool = False,
    header_only: bool = False,
    log: bool = False,
    nonlinear_only: bool = False,
    modulate: bool = False,
    fwhm: float | None = None,
    force: bool = False,
) -> Outcome:
    """Carries one of `image`, `labels`, `points`, `surface` or `tracts` from moving to fixed, or writes the `jacobian`.

    Args:
        result: one transform or several, as for a `Route`, and so are `inverse` and `force`. One of them may be a
            batch. Then `output` is a folder, and the input is either one file for all scans, or a folder or glob of
            files that are named like the scans.
        jacobian: moving volume over fixed volume, on the fixed grid. `log` takes its natural logarithm, and
            `nonlinear_only` divides by the affine's determinant.
        reference: an image whose grid the output takes. `spacing` sets the size of the output's voxels, in mm.
        interpolation: `nearest`, `linear` (the default), `cubic` or `lanczos`. For labels, `nearest` (the default), or
            `linear` for smooth borders.
        fill: the value beyond the input's field of view. By default that is 0, or air for a CT.
        no_antialias: leaves out the blur that precedes a much coarser grid.
        header_only: writes a rigid transform into a copy's header, and leaves the voxels as they are.
        modulate: keeps the image's amount, such as a tissue's volume, and not its values. With `nonlinear_only`, the
            amount is divided by the affine's determinant.
        fwhm: smooths the output by a Gaussian with this full width at half maximum, in mm.
    """
    given = {"image": image, "labels": labels, "points": points, "surface": surface, "tracts": tracts}
    kinds = [kind for kind, source in given.items() if source is not None] + ["jacobian"] * jacobian
    if len(kinds) != 1:
        raise InputError("apply needs exactly one of --image, --labels, --points, --surface, --tracts and --jacobian")
    request = Request(
        kinds[0],
        reference,
        spacing,
        interpolation,
        fill,
        no_antialias,
        header_only,
        log,
        nonlinear_only,
        modulate,
        fwhm,
    )
    source, transforms = given.get(request.kind), as_list(result)
    for place, one in enumerate(transforms):
        if names_batch(one):
            return _apply_to_batch(transforms, place, source, as_path(output), request, inverse, force)
    return carry(Route(transforms, inverse=inverse, force=force), source, as_path(output), request)


def _apply_to_batch(
    transforms: list,
    place: int,
    source: ImageSource | None,
    output: Path,
    request: Request,
    inverse: bool,
    force: bool,
) -> Outcome:
    """`place` says which of the transforms is the batch."""
    folder, options = split_options(transforms[place])
    manifest, is_inverted = Manifest.read(folder), "inverse" in options
    if output.name.lower().endswith(sum(ENDINGS.values(), ())):
        raise InputError(f"{output}: must be a folder, since {folder} is a batch")
    if not manifest.scans:
        raise InputError(f"{folder}: holds no scans any more; run the batch again")
    check_writable(output, output)
    sources = _sources_by_scan(source, manifest, request, starts_on_scans=inverse == is_inverted and not force)
    inputs = {os.path.realpath(one) for one in (*manifest.paths.values(), *sources.values()) if isinstance(one, Path)}
    before, after = ([single_link(one) for one in part] for part in (transforms[:place], transforms[place + 1 :]))
    names, outcomes, notes = _output_names(sources, request, inverse), [], manifest.notes(folder)
    for scan in progress(manifest.scans, "scan"):
        try:
            Record.read(folder, manifest, scan).check_usable(folder)
            if scan not in sources:
                raise InputError(f"{source}: has no file named like {scan}")
            path, link = output / names[scan], read_link(folder / scan)
            if os.path.realpath(path) in inputs:
                raise InputError(f"{path}: is an input and would be overwritten; choose another output")
            route = Route([*before, link.inverted() if is_inverted else link, *after], inverse=inverse, force=force)
            outcomes.append(carry(route, sources[scan], path, request))
            notes += changed_notes(Path(manifest.sources[scan]), folder / scan)
        except InputError as error:
            outcomes.append(Outcome("", status="failed", reasons=[str(error)]))
    return Outcome(
        f"Wrote {sum(bool(outcome.files) for outcome in outcomes)} of {len(outcomes)} files into {output}",
        [file for outcome in outcomes for file in outcome.files],
        worst_status(outcome.status for outcome in outcomes),
        list(dict.fromkeys(reason for outcome in outcomes for reason in outcome.reasons)),
        list(dict.fromkeys(note for outcome in outcomes for note in outcome.notes)) + notes,
    )


def _sources_by_scan(
    source: ImageSource | None, manifest: Manifest, request: Request, starts_on_scans: bool
) -> dict[str, ImageSource | None]:
    if isinstance(source, str | Path):
        files = list_collection(source, ENDINGS.get(request.kind, IMAGE_ENDINGS))
        if files is not None:
            return dict(match_files(files, manifest.paths)[0])
    if source is not None and starts_on_scans:
        raise InputError(
            f"{source if isinstance(source, str | Path) else 'the image'}: one file cannot lie in every scan's space; "
            "add --inverse to bring it from the template, give a folder with a file for each scan, or add --force"
        )
    return dict.fromkeys(manifest.scans, source)


def _output_names(sources: dict[str, ImageSource | None], request: Request, inverse: bool) -> dict[str, str]:
    """A name starts with its scan's id, unless the input's own name says whose it is."""
    short = {scan: _output_name(scan, source, request, inverse, True) for scan, source in sources.items()}
    uses = Counter(short.values())
    return {scan: _output_name(scan, sources[scan], request, inverse, uses[name] == 1) for scan, name in short.items()}


def _output_name(scan: str, source: ImageSource | None, request: Request, inverse: bool, may_drop_id: bool) -> str:
    if source is None:
        parts = {"inverse": inverse, "nonlinear": request.nonlinear_only, "log": request.log, "jacobian": True}
        return "_".join([scan, *(part for part, applies in parts.items() if applies)]) + ".nii.gz"
    if not isinstance(source, str | Path):
        return f"{scan}_{request.kind}.nii.gz"
    path = Path(source)
    stem, ending = stem_of(path), ".nii.gz"
    if request.kind == "points":
        ending = {".fcsv": ".fcsv", ".json": ".mrk.json"}.get(path.suffix.lower(), ".csv")
    elif request.kind in ("surface", "tracts"):
        ending = "".join(path.suffixes[-2:]) if path.name.endswith(".surf.gii") else path.suffix
        stem = path.name.removesuffix(ending)
    if may_drop_id and is_named_like(path, scan):
        return f"{stem}_{'modulated' if request.modulate else 'warped'}{ending}"
    return f"{scan}_{stem}{'_modulated' * request.modulate}{ending}"
