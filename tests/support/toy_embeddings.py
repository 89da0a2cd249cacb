"""Generated embeddings."""

import torch


def clusters(classes, width=48, noise=1.6):
    """A function that draws so many points of each class."""
    torch.manual_seed(0)
    centres = torch.randn(classes, width)

    def draw(counts):
        labels = torch.arange(classes).repeat_interleave(torch.tensor(counts))
        return centres[labels] + noise * torch.randn(len(labels), width), labels

    return draw


def accuracy(head, points, labels):
    return (head(points).argmax(1) == labels).float().mean().item()
