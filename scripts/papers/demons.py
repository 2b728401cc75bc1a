"""Thirion's Demons, by ITK's filter, from coarse to fine."""

import itk
import torch
from torch import Tensor
from torch.nn.functional import avg_pool3d

from icnet_bundle.geometry import resize_field

ITERATIONS_BY_SHRINK = {4: 60, 2: 40, 1: 15}
SMOOTHING_VOXELS = 1.0
VOLUME, FIELD = itk.Image[itk.F, 3], itk.Image[itk.Vector[itk.F, 3], 3]
FILTER = itk.DemonsRegistrationFilter[VOLUME, VOLUME, FIELD]


def demons(images: Tensor) -> Tensor:
    """The forward field (3, X, Y, Z), in voxels, for fixed and moving images (2, X, Y, Z) of like intensities."""
    field = images.new_zeros((3, *images.shape[1:]))
    for shrink, iterations in ITERATIONS_BY_SHRINK.items():
        fixed, moving = avg_pool3d(images, shrink)
        start = resize_field(field[None], list(fixed.shape))[0]
        step = FILTER.New()
        step.SetFixedImage(itk.image_from_array(fixed.numpy()))
        step.SetMovingImage(itk.image_from_array(moving.numpy()))
        # ITK takes an array's last axis for its first, so a vector's components run the other way.
        vectors = start.flip(0).movedim(0, -1).contiguous().numpy()
        step.SetInitialDisplacementField(itk.image_from_array(vectors, ttype=FIELD))
        step.SetNumberOfIterations(iterations)
        step.SetStandardDeviations(SMOOTHING_VOXELS)
        step.Update()
        field = torch.from_numpy(itk.array_from_image(step.GetOutput())).movedim(-1, 0).flip(0)
    return field.contiguous()
