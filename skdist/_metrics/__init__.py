"""The metrics: one record each, one file a family."""

from skdist._metrics.registry import METRICS, PRECOMPUTED, Exchanged, MetricArgument, find_spec
from skdist._metrics.user import Metric

__all__ = ["METRICS", "PRECOMPUTED", "Exchanged", "Metric", "MetricArgument", "find_spec"]
