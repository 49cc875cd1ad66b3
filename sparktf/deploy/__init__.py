"""Checking a cluster, and packing an environment for it."""

from sparktf.deploy._doctor import doctor

__all__ = ["doctor"]
