"""Images, transforms, points, data sets and result folders, to and from files.

Everything that leaves this package is in RAS mm; LPS exists only in its adapters. What cannot be read or written
raises `InputError`, and no writer leaves half a file.
"""

from .bundle import TEMPLATE_NAMES, bundle_file, display_name
from .datasets import Case, list_dataset
from .files import atomic_file, check_output, read_json, write_json
from .images import ImageSource, read_grid, read_image, read_labels, read_mask, write_image
from .points import Points, read_points, write_points
from .results import RESULT_FILES, RESULT_FORMAT_VERSION, check_result_folder, read_report, staged_result
from .tables import read_table, write_table
from .transforms import read_affine, read_mapping, write_affine, write_mapping

__all__ = [
    "RESULT_FILES",
    "RESULT_FORMAT_VERSION",
    "TEMPLATE_NAMES",
    "Case",
    "ImageSource",
    "Points",
    "atomic_file",
    "bundle_file",
    "check_output",
    "check_result_folder",
    "display_name",
    "list_dataset",
    "read_affine",
    "read_grid",
    "read_image",
    "read_json",
    "read_labels",
    "read_mapping",
    "read_mask",
    "read_points",
    "read_report",
    "read_table",
    "staged_result",
    "write_affine",
    "write_image",
    "write_json",
    "write_mapping",
    "write_points",
    "write_table",
]
