"""How much work a registration gets. Each preset is a list of stages."""

from dataclasses import replace

from ..options import one_of
from .affine import AffineStage
from .descent import DescentStage
from .lesions import LesionStage
from .network import NetworkStage
from .stage import Stage

_SMOOTH, _FINE = DescentStage().levels
_BRIEF = replace(_FINE, spacing_mm=1.4, steps=2, blur_mm=1.3, step_mm=1, slowing=2)
_THOROUGH = replace(_FINE, spacing_mm=1, steps=6, blur_mm=0.8, step_mm=0.45, bulk=0.06)
PRESETS: dict[str, list[Stage]] = {
    "fast": [AffineStage(), NetworkStage(coarse=True), DescentStage((_BRIEF,)), LesionStage()],
    "default": [AffineStage(), NetworkStage(), DescentStage(), LesionStage()],
    "accurate": [AffineStage(), NetworkStage(mirrored=True), DescentStage((_SMOOTH, _THOROUGH)), LesionStage()],
}


def preset_stages(preset: str) -> list[Stage]:
    """The stages of `fast`, `default` or `accurate`."""
    return list(PRESETS[one_of("preset", preset, *PRESETS)])
