"""A model for each group of rows: the driver's, the executor's and the child's part."""
