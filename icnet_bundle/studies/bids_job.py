"""A batch that also writes each of its results as BIDS Derivatives."""

import shutil
from pathlib import Path
from typing import Any

from ..datasets import ScanRecord
from ..datasets.derivatives import BATCHES, PIPELINE, Derivatives, Space, sidecar
from ..errors import InputError
from ..geometry import Image
from ..io import atomic_file, write_image, write_json
from ..io.batches import batch_differences
from ..io.files import PathLike, writing
from ..io.results import stored_identity
from ..io.transforms.ants import write_composite
from ..preprocessing.brain import find_brain
from ..registration import Registrar
from ..registration.inputs import read_inputs
from ..registration.result import Result
from ..wording import PASS_OVERWRITE
from .batch_job import BatchJob


class BidsJob(BatchJob):
    """Registers scans of the data set `root` into the batch for `template`, which lies inside `output`."""

    def __init__(self, root: Path, output: Path, template: PathLike, registrar: Registrar, overwrite: bool) -> None:
        self.root, self.output, self.space = root, output, Space.of(template)
        super().__init__(output / BATCHES / self.space.label, registrar, template, overwrite=overwrite)

    def _update(self, scan: ScanRecord) -> None:
        """Runs while the scan's result folder is held, so that no other job writes its derivatives meanwhile."""
        files, folder = Derivatives(self.output, scan.image.relative_to(self.root), self.space), self.folder / scan.id
        # Once the batch has been deleted, only the derivatives know their settings.
        is_orphan = files.identity and not stored_identity(folder) and not self.overwrite
        if is_orphan and (changes := batch_differences(files.identity, self.identity)):
            raise InputError(f"{files.to_template}: differs from this run in {changes}; {PASS_OVERWRITE} to replace it")
        super()._update(scan)
        result = Result.load(folder)
        if not files.are_of(result.report["identity"]):
            self._export(scan, result, files)

    def _export(self, scan: ScanRecord, result: Result, files: Derivatives) -> None:
        images = read_inputs({"fixed": self.template, "moving": scan.image, "moving_lesion": scan.lesion})
        source = self._link(scan.image)
        native: dict[str, Any] = {"Sources": [source]}
        registered = {
            "Sources": [source, *([self._link(scan.lesion)] if scan.lesion else [])],
            "RegistrationStatus": result.status,
            "RegistrationReasons": result.reasons,
        }
        on_template = registered | self._spatial_fields()
        intensities = {
            "SkullStripped": bool(find_brain(images["moving"]).stripped),
            "Description": "The scan in its own intensities, without correction.",
        }
        brain = {"Type": "Brain", "Description": "The inside of the skull."}
        with writing(files.scan.parent):
            files.remove_from_space()

        write_image(files.scan, images["moving"])
        write_image(files.mask, result.brain_mask)
        with atomic_file(files.warped) as partial:
            shutil.copyfile(self.folder / scan.id / "warped.nii.gz", partial)
        write_image(files.warped_mask, _on_template(result.brain_mask, result))
        sidecars = {
            files.scan: native | intensities,
            files.mask: native | brain,
            files.warped: on_template | intensities,
            files.warped_mask: on_template | brain,
        }
        if scan.lesion:
            write_image(files.warped_lesion, _on_template(images["moving_lesion"], result))
            sidecars[files.warped_lesion] = on_template | {"Type": "Lesion"}
        write_composite(files.from_template, result.inverse, result.inverse.grid)
        write_composite(files.to_template, result.forward, result.forward.grid)
        sidecars[files.from_template] = registered
        # It comes last, and so says that the others are whole.
        sidecars[files.to_template] = registered | {PIPELINE: result.report["identity"]}
        for file, fields in sidecars.items():
            write_json(sidecar(file), fields)

    def _link(self, raw: Path) -> str:
        return f"bids:raw:{raw.relative_to(self.root).as_posix()}"

    def _spatial_fields(self) -> dict[str, str]:
        """What BIDS asks of an image in a space that is not standard, or with a `res-` in its name."""
        fields = {"SpatialReference": self.space.reference.as_uri()} if self.space.reference else {}
        if self.space.res:
            fields["Resolution"] = " x ".join(f"{side:.3g}" for side in self.template.grid.spacing) + " mm"
        return fields


def _on_template(mask: Image, result: Result) -> Image:
    share = result.forward.pull(Image(mask.data.float(), mask.grid))
    return Image(share.data > 0.5, share.grid)
