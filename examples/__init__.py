"""Programs to run and to copy from. Each says how in its first lines."""
