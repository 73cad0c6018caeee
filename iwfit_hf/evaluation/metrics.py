from .epochs import _metric_class  # OLD

ProblemMetric = _metric_class()
