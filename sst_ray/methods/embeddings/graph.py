"""The graph of nearest neighbours among embeddings, and diffusion on it."""

import warnings

import torch
import torch.nn.functional as F
from sklearn.neighbors import NearestNeighbors

NEIGHBOURS = 10
_DIMENSIONS, _WHITENING_POWER = 256, -0.35
_DAMPING, _PAGERANK_STEPS = 0.95, 25


class NeighbourGraph:
    """Symmetric links between the labelled points, which come first, and those of the stream."""

    def __init__(self, labelled: torch.Tensor, stream: torch.Tensor) -> None:
        points = torch.cat([labelled, stream])
        points = points - points.mean(0)
        values, vectors = torch.linalg.eigh(points.T @ points)
        whitening = (vectors * values.clamp(min=1e-4 * values[-1] + 1e-12) ** _WHITENING_POWER)[:, -_DIMENSIONS:]
        count, near = len(points), min(NEIGHBOURS, len(points) - 1)
        search = NearestNeighbors(n_neighbors=near, algorithm="brute").fit(F.normalize(points @ whitening).numpy())
        distances, others = (torch.from_numpy(found).flatten() for found in search.kneighbors())
        weights = ((1 - distances.float() ** 2 / 2).clamp(min=1e-3) ** 3).repeat(2)  # of the cosines
        links = torch.stack([torch.arange(count).repeat_interleave(near), others])
        links = torch.cat([links, links.flip(0)], 1)
        self.labelled, self.degrees = len(labelled), torch.zeros(count).index_add_(0, links[0], weights)
        with warnings.catch_warnings(action="ignore"):  # that sparse tensors are in beta
            transitions = torch.sparse_coo_tensor(links, weights / self.degrees[links[0]], (count, count))
            self.transitions = transitions.coalesce().to_sparse_csr()

    def diffuse(self, seeds: torch.Tensor, alpha: float = 0.85, steps: int = 5) -> torch.Tensor:
        """Iterates F <- alpha * S @ F + (1 - alpha) * Y, where each row of S sums to 1."""
        scores = seeds
        for _ in range(steps):
            scores = torch.lerp(seeds, self.transitions @ scores, alpha)
        return scores

    def pagerank(self, targets: torch.Tensor) -> torch.Tensor:
        """Personalised PageRank (points, classes): the density of walks from each class's labels, whose mean is 1."""
        starts = F.normalize(targets, p=1, dim=0) / self.degrees[: self.labelled, None] * self.degrees.sum()
        return self.diffuse(F.pad(starts, (0, 0, 0, len(self.degrees) - self.labelled)), _DAMPING, _PAGERANK_STEPS)

    def cut(self, classes: torch.Tensor) -> float:
        """The share of the links that join different classes, given each point's class."""
        members = F.one_hot(classes).float()
        return 1 - float((self.transitions @ members * members).sum(1).mean())
