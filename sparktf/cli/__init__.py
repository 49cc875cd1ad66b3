"""The `sparktf` command."""

from sparktf.cli._main import main

__all__ = ["main"]
