"""Any process: Spark's versions and Connect, Arrow's versions, file systems, and shipping code.

Other packages use these modules by name, as in `storage.read_bytes(url)`.
"""

__all__ = [
    "addresses",
    "arrow",
    "checksums",
    "dataframes",
    "devices",
    "folders",
    "hadoop",
    "jobs",
    "messages",
    "paths",
    "patterns",
    "sessions",
    "shipping",
    "storage",
]
