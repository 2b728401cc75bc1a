"""How much work a registration gets."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Preset:
    """
    Attributes:
        zooms: one pass of the network each, every later one on the image as warped so far. At a zoom above 1 the
            network sees smaller voxels than it was trained on, and so finer detail; below 1 it has less to do.
        mirrored: whether each pass is averaged with one on the pair's mirror image.
        steps: steps of refinement, the first of them at most `step_mm` long.
    """

    zooms: tuple[float, ...] = (1,)
    mirrored: bool = False
    steps: int = 0
    step_mm: float = 0.6


PRESETS = {
    "fast": Preset(zooms=(0.8,), steps=2),
    "default": Preset(steps=5),
    "accurate": Preset(zooms=(1, 4 / 3), mirrored=True, steps=4, step_mm=0.45),
}
