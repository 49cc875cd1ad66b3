"""Any process: Spark's versions and Connect, Arrow's versions, file systems, and shipping code.

Other packages use these modules by name, as in `storage.read_bytes(url)`.
"""

__all__ = [
    "arrow",
    "dataframes",
    "folders",
    "hadoop",
    "jobs",
    "paths",
    "sessions",
    "shipping",
    "storage",
]
