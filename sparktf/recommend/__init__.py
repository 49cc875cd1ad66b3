"""Vocabularies, and recommendations in bulk."""

from sparktf.recommend._top_k import top_k
from sparktf.recommend._vocabulary import Vocabulary, build_vocabulary

__all__ = ["Vocabulary", "build_vocabulary", "top_k"]
