"""Child process: Embedding tables that are sharded among the workers."""

from sparktf._training.tables._creating import patch_tables, patch_variables

__all__ = ["patch_tables", "patch_variables"]
