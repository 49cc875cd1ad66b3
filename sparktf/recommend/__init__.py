"""Vocabularies, histories, recommendations in bulk, and how good they are."""

from sparktf.recommend._embeddings import embeddings
from sparktf.recommend._metrics import ranking_metrics
from sparktf.recommend._top_k import top_k
from sparktf.recommend._vocabulary import Vocabulary, build_vocabularies, build_vocabulary
from sparktf.recommend._windows import windows

__all__ = [
    "Vocabulary",
    "build_vocabularies",
    "build_vocabulary",
    "embeddings",
    "ranking_metrics",
    "top_k",
    "windows",
]
