"""ANTs' SyN on two images that are already aligned, in the peers' own environment.

    syn.py FOLDER

Reads `fixed.nii.gz` and `moving.nii.gz` there, and writes `warp.nii.gz` and `inverse_warp.nii.gz`.
"""

import os
import sys

import ants

# ANTsPy's default ends in 0, which on 2 mm images would stop at 4 mm.
ITERATIONS = (40, 20, 10)

os.chdir(sys.argv[1])
fixed, moving = ants.image_read("fixed.nii.gz"), ants.image_read("moving.nii.gz")
result = ants.registration(fixed, moving, "SyNOnly", "Identity", outprefix="own_", reg_iterations=ITERATIONS)
os.replace(result["fwdtransforms"][0], "warp.nii.gz")
os.replace(result["invtransforms"][-1], "inverse_warp.nii.gz")
