"""Driver: which files below a path make up its table, and what their folders' names say."""

from sparktf.io._folders._listing import Listing, list_own_files, list_table

__all__ = ["Listing", "list_own_files", "list_table"]
