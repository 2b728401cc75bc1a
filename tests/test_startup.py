"""The command line's quick start and end, in processes of their own."""

import subprocess
import sys


def run(script):
    return subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)


def test_what_the_start_leaves_out_loads_when_it_is_needed():
    done = run("""
import gc, sys
from icnet_bundle.startup import load_libraries
load_libraries(64 << 20)
assert "torch" in sys.modules and not {"pydicom", "torch._meta_registrations"} & set(sys.modules) and gc.isenabled()
import pydicom, torch
assert pydicom.Dataset and torch._meta_registrations.register_meta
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
