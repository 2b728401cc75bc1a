"""Losses over batches of images (B, C, X, Y, Z) and fields (B, 3, X, Y, Z) in voxels. Each gives one number."""

from .combined import RegistrationLoss
from .labels import LabelLoss
from .regularity import AntiFoldingLoss, InverseConsistencyLoss, SmoothnessLoss
from .similarity import LocalCorrelationLoss, SquaredDifferenceLoss

__all__ = [
    "AntiFoldingLoss",
    "InverseConsistencyLoss",
    "LabelLoss",
    "LocalCorrelationLoss",
    "RegistrationLoss",
    "SmoothnessLoss",
    "SquaredDifferenceLoss",
]
