"""Runs a script, with its arguments, and then reports."""

import runpy
import sys

from report import report

del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
report()
