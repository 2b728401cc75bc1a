"""Networks. Those in `PAIR_NETWORKS` map a pair (B, 2, X, Y, Z) to both fields (B, 6, X, Y, Z), in voxels."""

from .baselines import TwoWayLocalNet, TwoWayVoxelMorph
from .icnet import ICNet
from .pyramid import PyramidICNet

PAIR_NETWORKS = ("PyramidICNet", "ICNet", "TwoWayVoxelMorph", "TwoWayLocalNet")

__all__ = ["PAIR_NETWORKS", "ICNet", "PyramidICNet", "TwoWayLocalNet", "TwoWayVoxelMorph"]
