import torch.nn.functional as F


def loss(logits, targets, gamma=2.0):
    """The focal loss (Lin et al., 2017): cross-entropy that cares less for the tokens that are already likely."""
    cross_entropy = F.cross_entropy(logits, targets, reduction="none")
    return (1 - (-cross_entropy).exp()) ** gamma * cross_entropy
