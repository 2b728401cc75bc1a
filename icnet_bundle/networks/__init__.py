"""Networks. Those in `PAIR_NETWORKS` map a pair (B, 2, X, Y, Z) to both fields (B, 6, X, Y, Z), in voxels."""

from .pyramid import PyramidICNet

PAIR_NETWORKS = ("PyramidICNet",)

__all__ = ["PAIR_NETWORKS", "PyramidICNet"]
