"""The pull toward a row's earlier predictions, which were made before the model had learnt its label by heart."""

import numpy as np
import torch
from torch import Tensor


def pull_targets(mean_probs: np.ndarray, strength: float) -> Tensor:
    """The mean probabilities, squared and scaled to add up to `strength`. A row without a visit gets zeros."""
    sharpened = torch.from_numpy(mean_probs).square()
    return strength * sharpened / sharpened.sum(1, keepdim=True).clamp(min=1e-30)


def pulled(losses: Tensor, logits: Tensor, targets: Tensor | None) -> Tensor:
    """Each row's loss, plus the cross-entropy against its targets."""
    if targets is None:
        return losses
    return losses - (targets.to(losses) * logits.log_softmax(1, dtype=losses.dtype)).sum(1)
