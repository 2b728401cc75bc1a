"""Reading a pair with its masks and lesions, and recognising it again."""

import os
from collections.abc import Mapping

import torch
from isal import isal_zlib
from torch import Tensor

from ..errors import InputError
from ..geometry import Image, regrid
from ..io import ImageSource, read_image, read_lesion, read_mask

SIDES = ("fixed", "moving")
READERS = {"": read_image, "mask": read_mask, "lesion": read_lesion}
ROLES = (*SIDES, *(f"{side}_{part}" for part in ("mask", "lesion") for side in SIDES))


def read_inputs(sources: Mapping[str, ImageSource | None]) -> dict[str, Image]:
    """Those of the `ROLES` that are given, with each mask and lesion on its image's grid."""
    images: dict[str, Image] = {}
    for role in ROLES:
        side, _, part = role.partition("_")
        if (source := sources.get(role)) is not None:
            image = READERS[part](source)
            images[role] = image if not part or image.grid.matches(images[side].grid) else _on(image, images[side])
        elif not part and role in sources:
            raise InputError(f"the {side} image is missing")
    return images


def _on(mask: Image, image: Image) -> Image:
    """A mask may be stored on any grid of its image's world. ITK saves it where the image's qform says."""
    if image.qform and mask.grid.matches(image.qform, 0.25):
        return Image(mask.data, image.grid, mask.name, mask.notes)
    kept = regrid(mask, image.grid) > 0.5
    if mask.data.any() and not kept.any():
        raise InputError(f"{mask.name}: what this file marks lies wholly outside {image.name}")
    note = f"{mask.name}: lies on another grid than {image.name}, and is placed by its own header"
    return Image(kept, image.grid, mask.name, (*mask.notes, note))


def files_of(images: Mapping[str, Image]) -> dict[str, str]:
    """The absolute paths of the inputs that came from files."""
    return {role: os.path.abspath(image.name) for role, image in images.items() if os.path.exists(image.name)}


def checksum(tensor: Tensor) -> str:
    return f"{isal_zlib.crc32(tensor.cpu().contiguous().numpy()):08x}"


def fingerprint(image: Image) -> str:
    """Of the values and their place, whatever file they came from."""
    place = torch.tensor([*image.grid.shape, *image.grid.affine.flatten()]).float() + 0.0
    return f"{checksum(image.data)}-{checksum(place)}"
