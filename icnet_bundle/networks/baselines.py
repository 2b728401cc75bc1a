"""MONAI's registration networks, which the EDW paper uses, under the pair contract.

MONAI is imported only when one is built, because it takes seconds to load.
"""

from torch import Tensor, nn

from ..geometry import integrate
from .two_way import TwoWayNetwork


class TwoWayVoxelMorph(TwoWayNetwork):
    """MONAI's VoxelMorph U-Net at its default widths. With `squarings`, it predicts a velocity and integrates it."""

    def __init__(self, squarings: int = 0) -> None:
        from monai.networks.nets import VoxelMorphUNet

        super().__init__(16, 8, squarings=squarings)
        self.squarings = squarings
        self.unet = VoxelMorphUNet(
            spatial_dims=3,
            in_channels=2,
            unet_out_channels=32,
            channels=(16, 32, 32, 32, 32, 32),
            final_conv_channels=(16, 16),
        )
        head = [layer for layer in self.unet.modules() if isinstance(layer, nn.Conv3d)][-1]
        for weight in head.parameters():
            nn.init.normal_(weight, std=1e-5)  # as VoxelMorph's authors do, to start at the identity

    def one_way(self, pair: Tensor) -> Tensor:
        # MONAI's own `VoxelMorph` would also warp the image, and integrate in the convolutions' precision.
        return integrate(self.unet(pair).float(), self.squarings)


class TwoWayLocalNet(TwoWayNetwork):
    """MONAI's `LocalNet`, the label-driven network of Hu and others (2018), summing fields from `depth` + 1 levels."""

    def __init__(self, filters: int = 16, depth: int = 3) -> None:
        from monai.networks.nets import LocalNet

        super().__init__(2**depth, 2**depth, filters=filters, depth=depth)
        self.unet = LocalNet(
            spatial_dims=3,
            in_channels=2,
            num_channel_initial=filters,
            extract_levels=tuple(range(depth + 1)),  # type: ignore[arg-type]
            out_kernel_initializer="zeros",
            out_channels=3,
            mode="trilinear",
            align_corners=False,
        )

    def one_way(self, pair: Tensor) -> Tensor:
        return self.unet(pair).float()
