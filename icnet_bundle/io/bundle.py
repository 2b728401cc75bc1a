"""The files that ship with the package."""

from pathlib import Path

PACKAGE = Path(__file__).resolve().parents[1]
TEMPLATE_NAMES = {"mni152": "MNI152NLin2009aSym", "colin27": "Colin27"}


def bundle_file(relative: str | Path) -> Path:
    """A path such as `models/model.pt`, which lies inside the package in a wheel and beside it in a checkout."""
    packaged = PACKAGE / "bundle"
    return (packaged if packaged.is_dir() else PACKAGE.parent) / relative


def find_template(source: object) -> tuple[Path, str] | None:
    """The file and full name of the shipped template that a string names, in short or in full and in any case."""
    for short, full in TEMPLATE_NAMES.items():
        if isinstance(source, str) and source.lower() in (short, full.lower()):
            return PACKAGE / "templates" / f"{short}.nii.gz", full
    return None


def display_name(source: object) -> str:
    """A template's full name, or else the path as it was given."""
    template = find_template(source)
    return template[1] if template else str(source)
