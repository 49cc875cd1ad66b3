"""Datasets as plain Python rows, to compare with df.collect()."""

import tensorflow as tf


def listed(tensor):
    if isinstance(tensor, dict):
        return {key: listed(value) for key, value in tensor.items()}
    return tensor.to_list() if isinstance(tensor, tf.RaggedTensor) else tensor.numpy().tolist()


def columns(dataset):
    """One list of values for each tensor of the element, over all batches."""
    batches = [tf.nest.flatten(batch) for batch in dataset]
    joined = [
        [row for part in parts for row in listed(part)] for parts in zip(*batches, strict=True)
    ]
    return tf.nest.pack_sequence_as(dataset.element_spec, joined)
