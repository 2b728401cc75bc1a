"""The seven networks that the two papers compare, each trained by the bundle's own configs."""

import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from icnet_bundle.io import bundle_file

ICNETS = {
    "ICNet": ["paper"],
    "ICNet-1": ["paper", "icnet1"],
    "ICNet-2": ["paper", "icnet2"],
    "plain": ["paper", "icnet1", "icnet2"],
}
PATCH_NETWORKS = {
    "VoxelMorph": ["voxelmorph"],
    "VoxelMorph+J": ["voxelmorph", "voxelmorph_jacobian"],
    "LocalNet": ["voxelmorph", "localnet"],
}
PATCH_MM, ICNET_CROP_MM, BRAIN_MM = 64, 96, 224
LOCALNET_FILTERS = 8
# Over a few hundred steps the papers' rate is too slow, and one fold times 1e5 stalls Adam unless it is clipped.
SHORT_RUN = {"learning_rate": 1e-3, "clip": 0.1, "averaging": 0.02}


@dataclass(frozen=True)
class Training:
    """Equal budgets: every network sees the same pairs in the same order, for `steps` steps."""

    ixi: Path
    folder: Path
    cache: Path
    spacing: int
    steps: int
    published_rate: bool = False

    def model(self, name: str) -> Path:
        """The folder of a finished run. One that was interrupted resumes."""
        run = self.folder / name
        if not (run / "finished").exists():
            overlays = (ICNETS | PATCH_NETWORKS)[name]
            files = [str(bundle_file(f"configs/{stem}.json")) for stem in ["train", *(f"train_{o}" for o in overlays)]]
            command = [sys.executable, "-m", "monai.bundle", "run", "training", "--config_file", str(files)]
            command += [f"--{key}={value}" for key, value in self._options(name, run).items()]
            self.folder.mkdir(parents=True, exist_ok=True)
            print(f"Training {name}; see {run}.log", flush=True)
            with open(f"{run}.log", "a") as log:
                subprocess.run(command, stdout=log, stderr=log, check=True)
            (run / "finished").touch()
        return run

    def _options(self, name: str, run: Path) -> dict[str, object]:
        epochs = next(count for count in range(-(-self.steps // 1000), self.steps + 1) if self.steps % count == 0)
        options: dict[str, object] = {"dataset_dir": self.ixi, "output_dir": run, "cache_dir": self.cache}
        options |= {"spacing": self.spacing, "epochs": epochs, "steps_per_epoch": self.steps // epochs}
        options |= {"ignored_labels": [1], "augmentation#stripping": "tight", "validation_pairs": 1}
        options |= {} if self.published_rate else SHORT_RUN
        if name in ICNETS:
            return options | {"patch": ICNET_CROP_MM // self.spacing, "window": BRAIN_MM // self.spacing}
        options |= {"patch": PATCH_MM // self.spacing, "labels_cover_brain": True}
        return options | ({"network_def#filters": LOCALNET_FILTERS} if name == "LocalNet" else {})
