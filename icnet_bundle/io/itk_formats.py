"""NRRD, MetaImage and DICOM, through ITK, which is imported only when one of them turns up."""

from pathlib import Path

from .volume import Volume

ITK_ENDINGS = (".nrrd", ".nhdr", ".mha", ".mhd")


def open_itk_file(path: Path) -> Volume:
    raise NotImplementedError


def open_dicom_folder(path: Path) -> Volume:
    raise NotImplementedError
