"""The metrics: one record each, one file a family."""

from skdist._metrics.registry import METRICS, PRECOMPUTED, find_record
from skdist._metrics.user import Metric

__all__ = ["METRICS", "PRECOMPUTED", "Metric", "find_record"]
