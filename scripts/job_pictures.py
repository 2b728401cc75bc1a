"""Draws the pictures of the pages on change and on review from Colin27: python scripts/job_pictures.py docs

The review page is photographed in the system's Chromium.
"""

import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import PIL.Image
import torch
from PIL import ImageDraw
from playwright.sync_api import sync_playwright
from scipy.ndimage import map_coordinates

from icnet_bundle import batch, longitudinal
from icnet_bundle.geometry import Image, regrid, warp
from icnet_bundle.io import read_image, write_image
from icnet_bundle.registration import Result
from icnet_bundle.reports.drawing import font, grey, grey_range, mosaic, plane_grid, slice_of

TILE, SIDE_MM, CENTRE, SPACING_MM = 300, 205, np.array([0, -20, 22]), 1.5
# Each made-up change: its centre in RAS mm, its width in mm, and the growth of lengths at its centre.
CHANGES = [((-14, -8, 22), 12, 0.15), ((38, -55, 22), 12, -0.12)]
RED, BLUE, FULL_COLOUR = np.array([255, 40, 0]), np.array([0, 110, 255]), 0.3


def changed(scan: Image) -> Image:
    voxels = torch.stack(torch.meshgrid(*map(torch.arange, scan.grid.shape), indexing="ij"))
    field = torch.zeros(voxels.shape)
    for centre, width, growth in CHANGES:
        offset = voxels - torch.tensor(np.linalg.solve(scan.grid.affine, [*centre, 1])[:3]).view(3, 1, 1, 1)
        field -= growth * offset * torch.exp(-0.5 * (offset.norm(dim=0) * SPACING_MM / width) ** 2)
    # Linear interpolation would blur this visit alone, which shows as change.
    values = torch.from_numpy(map_coordinates(scan.data.numpy(), (voxels + field).numpy(), order=3))
    return Image(values.clamp(min=0) * (warp(scan.data[None, None], field[None])[0, 0] > 0), scan.grid)


def draw_change(work: Path, path: Path) -> None:
    colin = read_image("colin27")
    grid = colin.grid.with_spacing(SPACING_MM)
    first = Image(regrid(colin, grid), grid)
    visits = {"year0": first, "year5": changed(first)}
    for name, scan in visits.items():
        write_image(work / f"{name}.nii.gz", scan)
    longitudinal([work / f"{name}.nii.gz" for name in visits], work / "person")

    plane = plane_grid("axial", CENTRE, np.eye(3), SIDE_MM, TILE)
    tiles = [grey(slice_of(scan, plane), *grey_range(first)) for scan in visits.values()]
    template, change = (read_image(work / f"person/{name}.nii.gz") for name in ("template", "change_year0_to_year5"))
    # The person's space is upright and centred, so the slice is carried there.
    to_person = np.linalg.inv(Result.load(work / "person/year0").affine)
    plane = plane.moved(to_person)
    under, share = grey(slice_of(template, plane), *grey_range(template)), slice_of(change, plane)[..., None]
    opacity = (np.abs(share) / FULL_COLOUR).clip(0, 1)
    tiles.append((under + opacity * (np.where(share > 0, RED, BLUE) - under)).astype(np.uint8))
    picture = mosaic([tiles])
    for column, title in enumerate([*visits, "change_year0_to_year5"]):
        ImageDraw.Draw(picture).text((column * TILE + 6, 4), title, font=font(15))
    picture.save(path, optimize=True)


def draw_review(work: Path, path: Path) -> None:
    write_image(work / "colin27.nii.gz", read_image("colin27"))
    batch("mni152", work / "colin27.nii.gz", work / "normalised")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1100, "height": 590})
        page.goto((work / "normalised/index.html").as_uri())
        page.locator("img:visible").first.click()
        page.wait_for_timeout(1000)
        page.screenshot(path=work / "viewer.png")
    PIL.Image.open(work / "viewer.png").quantize(method=PIL.Image.Quantize.MAXCOVERAGE).save(path, optimize=True)


with tempfile.TemporaryDirectory() as folder:
    draw_change(Path(folder), Path(sys.argv[1]) / "change.png")
    draw_review(Path(folder), Path(sys.argv[1]) / "review.png")
