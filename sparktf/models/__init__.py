"""Keras models to bytes and back. Nothing here is public."""
