"""Sliding-window inferers. This package needs only MONAI and torch, so another app can copy it whole."""

from .edw import EDWInferer
from .fusions import DISTANCES, FUSIONS
from .patch_fusion import PatchFusionInferer

__all__ = ["DISTANCES", "FUSIONS", "EDWInferer", "PatchFusionInferer"]
