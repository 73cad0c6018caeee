from .epochs import SMOOTHED_METRIC, WORST_GROUP_METRIC, scoring_worst_group, worst_group_metrics  # noqa: F401
from .scores import subgroup_accuracies  # noqa: F401  # OLD
