"""Runs the demo, or a program that another tool has started through this module."""

import sys

from ._demo import demo
from ._launch import launch

if __name__ == "__main__":
    launch(sys.argv[1:], []) if sys.argv[1:] else demo()
