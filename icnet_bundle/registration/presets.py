"""How much work a registration gets."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Preset:
    """
    Attributes:
        zooms: one pass of the network each, every later one on the image as warped so far. A zoom above 1 shows the
            network smaller voxels than it was trained on, so that it sees finer detail.
        steps: steps of refinement.
    """

    zooms: tuple[float, ...]
    steps: int


PRESETS = {
    "fast": Preset(zooms=(1,), steps=0),
    "default": Preset(zooms=(1,), steps=4),
    "accurate": Preset(zooms=(1, 4 / 3), steps=6),
}
NETWORK_ALONE = PRESETS["fast"]
