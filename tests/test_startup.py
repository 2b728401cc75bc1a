"""The command line's quick start and end, in processes of their own."""

import subprocess
import sys


def run(script):
    return subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)


def test_tiling_and_dicom_work_after_the_lean_start():
    done = run("""
import gc, sys
from icnet_bundle.startup import load_libraries
load_libraries(64 << 20, only_shipped_networks=True)
import torch
assert torch.cuda.is_available() or not {"pydicom", "torch._meta_registrations"} & set(sys.modules)
from icnet_bundle import EDWInferer
import pydicom
assert gc.isenabled() and pydicom.Dataset and EDWInferer(4)(torch.ones(1, 1, 6, 7, 5), torch.neg).mean().round() == -1
""")
    assert done.returncode == 0, done.stderr


def test_a_users_model_gets_the_whole_of_torch():
    done = run("""
import sys
from icnet_bundle import cli
cli.run(["register", "a.nii", "b.nii", "--output", "c", "--model", "nowhere"], owns_process=True)
assert "torch._meta_registrations" in sys.modules
""")
    assert done.returncode == 0, done.stderr


def test_the_end_keeps_the_exit_code_the_output_and_other_libraries_handlers():
    done = run("""
import atexit
from icnet_bundle import cli
cli.run = lambda *_, **__: (print("unflushed", end=" "), atexit.register(print, "handler"), 3)[-1]
cli.main()
""")
    assert (done.returncode, done.stdout) == (3, "unflushed handler\n")
