"""Suites that ask whether a field is believable, which Dice cannot tell."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import numpy as np
import synthetic
import torch
from scipy import ndimage
from scoring import MNI152, Row, labels_of, manual_scans, people, points_of
from tools import Bench, stem

from icnet_bundle import Registrar
from icnet_bundle.geometry import Image, dilate
from icnet_bundle.geometry.grid import lattice
from icnet_bundle.io import read_image
from icnet_bundle.transforms import DisplacementField

STRUCTURES = {"ventricles": (torch.tensor([51, 52]), 0.33), "hippocampus": (torch.tensor([47, 48]), -0.08)}
ONE_PERSON = (
    ("raw/sub-01_T1w", "raw/sub-01_T2w"),
    ("raw/sub-02_T1w", "raw/sub-02_T2w"),
    ("ms/raw/01_visit2_T1", "ms/raw/01_visit2_T2"),
    ("ms/raw/01_visit2_T1", "ms/raw/01_visit2_FLAIR"),
)


def symmetry(bench: Bench, tool: str) -> Iterator[Row]:
    """How far a labelled voxel lands from itself, through A onto B and then through B onto A."""
    for a, b in list(pairwise(manual_scans(bench.data)))[4:8]:
        points = points_of(labels_of(a))
        back = bench.forward("pairs", tool, a, b).then(bench.forward("symmetry", tool, b, a))(points)
        yield {"case": stem(a), "gap_mm": float((back - points).norm(dim=0).mean())}


def sulci(bench: Bench, tool: str) -> Iterator[Row]:
    """How much of a scan's share of dark voxels, 0.1 to 0.4 of white matter, remains on MNI152."""
    for path in sorted((bench.data / "t1_1mm").glob("*.nii.gz")):
        image = read_image(path)
        tissue = image.data[image.data > 0]
        white = tissue[tissue > tissue[::9].quantile(0.75)].median()
        before, after = (
            ((values > 0.1 * white) & (values < 0.4 * white)).sum() / (values > 0.1 * white).sum()
            for values in (image.data, bench.forward("sulci", tool, MNI152, path).pull(image).data)
        )
        yield {"case": stem(path), "dark_kept": float(after / before)}


def modulation(bench: Bench, tool: str) -> Iterator[Row]:
    """Warped cortex times the Jacobian against the native volume, and the Jacobian's rim, for 20 heads of all ages."""
    brain = read_image(MNI152).data > 0
    shell, below = brain & dilate(~brain, 2), dilate(~brain, 8) & ~dilate(~brain, 4)
    heads = sorted(people(bench.data), key=lambda person: float(person["age"]))
    for person in heads[:: len(heads) // 19]:
        path = bench.data / "ixi" / "images" / f"{person['id']}.nii.gz"
        forward, labels = bench.forward("modulation", tool, MNI152, path), labels_of(path)
        cortex, jacobian = replace(labels, data=(labels.data >= 100).float()), forward.jacobian_determinant()
        volume = (forward.pull(cortex).data * jacobian).sum() * forward.grid.voxel_volume
        error = 100 * float(volume / cortex.data.sum() / labels.grid.voxel_volume - 1)
        rim = float(jacobian[shell].clamp(min=1e-3).log().mean() - jacobian[below].clamp(min=1e-3).log().mean())
        yield {"case": stem(path), "age": float(person["age"]), "error_%": error, "size_%": abs(error), "rim": rim}


def one_person(bench: Bench, tool: str) -> Iterator[Row]:
    """A T2 or FLAIR onto the same person's T1: the distance from the rigid result, as it is and after a distortion."""
    for names in ONE_PERSON:
        t1, other = (bench.data / f"{name}.nii.gz" for name in names)
        rigid, image = Registrar(transform="rigid")(t1, other), read_image(other)
        points = points_of(replace(rigid.fixed.tissue, data=rigid.fixed.tissue.data > 0.5))
        truth = rigid.forward(points)
        x, y, z = lattice(image.grid.affine, image.grid.shape, torch.device("cpu"))
        along_y = 4.5 * torch.sin(z / 21 + 1) * torch.cos(y / 25) * torch.cos(x / 48)
        distortion = DisplacementField(torch.stack([0 * x, along_y, 0 * z]), image.grid, np.eye(4))
        distorted, moved = bench.saved(f"{stem(other)}_distorted", distortion.pull(image)), distortion.inverted()(truth)
        gaps = {
            "from_rigid_mm": bench.forward("one_person", tool, t1, other)(points) - truth,
            "distortion_mm": moved - truth,
            "distortion_left_mm": bench.forward("one_person", tool, t1, distorted)(points) - moved,
        }
        yield {"case": stem(other), **{name: float(gap.norm(dim=0).mean()) for name, gap in gaps.items()}}


def contrast_agent(bench: Bench, tool: str) -> Iterator[Row]:
    """Two real visits, the second with gadolinium: the spread of log det J near the brain's surface, and deeper."""
    first, second = (bench.data / "ms" / "raw" / f"01_visit{number}_T1.nii.gz" for number in (1, 2))
    forward = bench.forward("contrast_agent", tool, first, second)
    inside = Registrar().prepared(first).brain_mask(forward.grid).numpy()
    depth, spread = ndimage.distance_transform_edt(inside, forward.grid.spacing), forward.jacobian_determinant().log()
    yield {"case": "01", "rim": float(spread[inside & (depth < 8)].std()), "deep": float(spread[depth >= 8].std())}


def follow_ups(
    bench: Bench, scan: Path, seed: int, pose_seeds: tuple[int, int, int]
) -> Iterator[tuple[str, Path, Image, dict[str, float]]]:
    """Writes a first visit and then, one by one, second ones with fresh noise, pose and bias field.

    Each comes with its kind, its labels and each structure's true change in percent, which is counted from the
    simulated displacement's own Jacobian. `pose_seeds` are for no change, change, and change with distortion.
    """
    image, labels = read_image(scan), labels_of(scan)
    bench.saved(f"{stem(scan)}_first", synthetic.noisy(image, np.random.default_rng([seed, 1])))
    change = sum(synthetic.shrinking(labels, ids, -share) for ids, share in STRUCTURES.values())
    shear = 1.5 * torch.sin(lattice(image.grid.affine, image.grid.shape, torch.device("cpu")).roll(1, 0) / 14)
    kinds = {"none": 0 * change, "change": change, "distorted": change + shear}
    for (kind, moves), pose_seed in zip(kinds.items(), pose_seeds, strict=True):
        again, own = synthetic.rescanned(image, labels, moves, np.random.default_rng([seed, pose_seed]))
        forms = {kind: again}
        if kind != "distorted":
            forms[f"{kind}_thick"] = synthetic.thick(again, 5)
        if kind == "none":
            forms["gamma"] = Image(again.data**1.5, again.grid)
        truth = DisplacementField(moves, image.grid, np.eye(4)).inverted().jacobian_determinant(image.grid)
        for name, visit in forms.items():
            yield name, bench.saved(f"{stem(scan)}_{name}", visit), own, _changes(truth, labels)


def _changes(jacobian: torch.Tensor, labels: Image) -> dict[str, float]:
    return {
        name: 100 * float(jacobian[torch.isin(labels.data, ids)].mean() - 1) for name, (ids, _) in STRUCTURES.items()
    }


def rescan(bench: Bench, tool: str) -> Iterator[Row]:
    """One person twice: the true change of two structures, and by how much the Jacobian misses it."""
    for seed, scan in enumerate(manual_scans(bench.data)[:3]):
        labels = labels_of(scan)
        for name, second, _, truths in follow_ups(bench, scan, seed, (2, 2, 2)):
            found = bench.forward("rescan", tool, second.with_name(f"{stem(scan)}_first.nii.gz"), second)
            row: Row = {"case": f"{stem(scan)} {name}"}
            for structure, read in _changes(found.jacobian_determinant(), labels).items():
                row |= {f"{structure}_true": truths[structure], f"{structure}_miss": read - truths[structure]}
            yield row
