"""Spare process: it imports TensorFlow once, and forks a child for each task that asks."""

from sparktf.runner._spare._main import main

__all__ = ["main"]
