"""Checking a cluster."""

from sparktf.deploy._doctor import doctor

__all__ = ["doctor"]
