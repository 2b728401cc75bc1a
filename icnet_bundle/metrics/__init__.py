"""Scores of a registration, as plain functions. Nothing here loads MONAI until a surface is measured."""

from .deformation import landmark_errors, regularity, round_trip_error
from .overlap import Overlap, label_overlap
from .surfaces import SurfaceDistances, surface_distances

__all__ = [
    "Overlap",
    "SurfaceDistances",
    "label_overlap",
    "landmark_errors",
    "regularity",
    "round_trip_error",
    "surface_distances",
]
