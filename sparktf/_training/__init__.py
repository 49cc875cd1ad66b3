"""Child process: what happens to Keras and TensorFlow while the user's function runs."""

from sparktf._training._install import TrainingOptions, install

__all__ = ["TrainingOptions", "install"]
