"""The stage that runs the model's network."""

from dataclasses import dataclass
from functools import reduce

from ..geometry import gaussian_blur
from ..geometry.fields import divergence
from .checks import agreement
from .midway import Midway
from .stage import Job

SWOLLEN_ML = 25.0  # Between a young and an old brain it is under 10, and in hydrocephalus about 100.
# One pass shrinks a ventricle to a third at best. On coarser voxels the network reaches further.
ZOOMS_FOR_SWOLLEN = (0.5, 0.5, 0.7, 1.0)


@dataclass(frozen=True)
class NetworkStage:
    """One pass of the network, on the scans as they lie so far.

    Attributes:
        zoom: above 1, the network sees smaller voxels than it was trained on, and so finer detail. Below 1 it has
            less to do.
        mirrored: whether the pass is averaged with one on the pair's mirror image.
        coarse: whether the default model leaves out its finest level, which is over half of its work.
    """

    zoom: float = 1.0
    mirrored: bool = False
    coarse: bool = False

    def __call__(self, midway: Midway, job: Job) -> Midway:
        model = job.predictor.model
        if job.transform != "deformable" or (midway.half is not None and not model.settings.refine):
            return midway
        if model.name != "default":  # A model that the user chose always runs, and runs as it was trained.
            is_known = model.settings.alignment == "brain" and model.settings.refine
            stage = self if is_known else NetworkStage()
            return job.predictor(midway, stage.zoom, stage.mirrored).decided(network="used")
        if midway.decisions.get("one_person"):
            return midway.decided(network="not used, since it would add differences that one person cannot have")
        if not (midway.fixed.has_brain and midway.moving.has_brain):
            return midway.decided(network="not used, since it knows only human brains")
        deformed = job.predictor(midway, self.zoom, self.mirrored, self.coarse)
        if (similarity := agreement(deformed).similarity) < agreement(midway).similarity:
            return midway.decided(network=midway.decisions.get("network", "not used, since it made the match worse"))
        if _swollen_ml(deformed, midway) > SWOLLEN_ML:
            further = reduce(job.predictor, (zoom * self.zoom for zoom in ZOOMS_FOR_SWOLLEN), deformed)
            deformed = further if agreement(further).similarity > similarity else deformed
        return deformed.decided(network="used")


def _swollen_ml(after: Midway, before: Midway) -> float:
    """The volume that a pass has more than doubled or halved, seen from a distance."""
    grid = after.grid(4)
    return int((gaussian_blur(divergence(after.half_on(grid) - before.half_on(grid)), 0.8).abs() > 0.4).sum()) * 0.064
