"""Searches a stream for images like the labelled ones, by their cosine to each class's mean."""

from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F

from sst_ray.evaluation.validation import Labels
from sst_ray.methods.embeddings.linear import Projection

_WHITENING_POWER = -0.25
_TYPICAL_SHARE = 0.75  # of the labelled images: the stream's images that score as high as those count as related
_LEAST_CANDIDATES = 4000  # unless they are far from all classes
_SLACK = 5  # candidates for each related image, as the search is rough and the graph decides after it
_DEVIATIONS, _FAR = (
    4,
    0.6,
)  # far is so many deviations below the labelled images' mean score, and under this share of it
_FAR_UNCHECKED, _NEAR_UNCHECKED = 0.4, 0.85  # shares of that mean score, with one label a class
_LEAST_SAVING = 0.4  # a search that would leave out less of the stream is not made


def search_space(sample: torch.Tensor, groups: list[slice]) -> Projection:
    """Centred on a sample of the stream and partly whitened, so that what is common in the stream counts little."""
    projection = Projection.of(sample, groups)
    points = projection(sample)
    values, vectors = torch.linalg.eigh(points.T @ points)
    return replace(projection, basis=projection.basis @ vectors * (values + values.mean() + 1e-9) ** _WHITENING_POWER)


@dataclass
class Search:
    space: Projection
    queries: torch.Tensor  # (classes, dimensions)
    least_score: float = -1
    related_share: float = 1  # of the stream, roughly

    @classmethod
    def of(
        cls, labelled: torch.Tensor, labels: Labels, sample: torch.Tensor, images: int, groups: list[slice]
    ) -> "Search":
        """`sample` is of a stream of so many images."""
        space = search_space(torch.cat([sample, labelled[:: 1 + 10 * len(labelled) // len(sample)]]), groups)
        points = space(labelled)
        sums = labels.targets.T @ points
        search = cls(space, F.normalize(sums))
        # Each labelled image is scored without itself and its near-copies. Alone in its class, it has the others.
        firsts = torch.arange(len(points)) if labels.groups is None else labels.groups
        others = sums[labels.truth] - torch.zeros_like(points).index_add_(0, firsts, points)[firsts]
        own = F.normalize(points) @ search.queries.T
        own = own.scatter(1, labels.truth[:, None], F.cosine_similarity(points, others, eps=1e-3)[:, None])
        own, (scores, classes) = own.amax(1), search._cosines(sample).max(1)
        # A common class lies near the stream's centre, where cosines are low, so each class has its own measure.
        usual = [own[labels.truth == number].quantile(1 - _TYPICAL_SHARE) for number in range(labels.classes)]
        typical = int((scores >= torch.stack(usual)[classes]).sum())
        share = min(1.0, max(_LEAST_CANDIDATES / images, _SLACK * (typical + 1) / (_TYPICAL_SHARE * len(sample))))
        least = float(
            max(scores.quantile(1 - share), min(own.min(), own.mean() - _DEVIATIONS * own.std(), _FAR * own.mean()))
        )
        if not labels.folds:  # then `own` are scores for other classes, which a related image reaches as a rule
            least = _NEAR_UNCHECKED * float(own.mean()) if scores.median() < _FAR_UNCHECKED * own.mean() else -1
        if (scores < least).float().mean() < _LEAST_SAVING:
            return search
        return replace(search, least_score=least, related_share=typical / (_TYPICAL_SHARE * len(sample)))

    @property
    def leaves_out(self) -> bool:
        return self.least_score > -1

    def finds(self, embeddings: torch.Tensor) -> torch.Tensor:
        return self._cosines(embeddings).amax(1) >= self.least_score

    def _cosines(self, embeddings: torch.Tensor) -> torch.Tensor:
        return F.normalize(self.space(embeddings)) @ self.queries.T
