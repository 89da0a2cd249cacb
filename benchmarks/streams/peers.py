"""Other ways to learn from the same points. Each gives a function from points to classes.

Their settings are the best of a few that were tried on EuroSAT and the first classes of CIFAR-100.
"""

import numpy as np
import torch
import torch.nn.functional as F
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import kneighbors_graph
from sklearn.semi_supervised import LabelSpreading, SelfTrainingClassifier


def _logistic(strength=100):
    return LogisticRegression(C=strength, max_iter=200)


def _with_unlabelled(model, labelled, truth, stream):
    return model.fit(torch.cat([labelled, stream]), np.r_[truth, np.full(len(stream), -1)]).predict


def logistic_probe(labelled, truth, stream):
    return _logistic().fit(labelled, truth).predict


def label_spreading(labelled, truth, stream):
    return _with_unlabelled(LabelSpreading("knn", n_neighbors=30, alpha=0.5, max_iter=100), labelled, truth, stream)


def self_training(labelled, truth, stream):
    return _with_unlabelled(SelfTrainingClassifier(_logistic(30), threshold=0.9, max_iter=5), labelled, truth, stream)


def poisson_learning(labelled, truth, stream):
    """Calder et al. 2020, and then logistic regression on its labels."""
    points = torch.cat([labelled, stream]).numpy()
    weights = kneighbors_graph(points, 10, mode="distance")
    farthest = np.repeat(weights.max(1).toarray(), 10) + 1e-9
    weights.data = np.exp(-4 * (weights.data / farthest) ** 2)
    weights = (weights + weights.T) / 2
    targets, degrees = np.eye(truth.max() + 1)[truth], np.asarray(weights.sum(1))
    sources = np.pad(targets - targets.mean(0), ((0, len(stream)), (0, 0)))
    scores = np.zeros_like(sources)
    for _ in range(200):
        scores = (sources + weights @ scores) / degrees
    return _logistic().fit(points, np.r_[truth, scores[len(truth) :].argmax(1)]).predict


def pt_map(labelled, truth, stream):
    """Hu et al. 2021: class means by optimal transport, which takes the classes as even."""
    targets = F.one_hot(torch.from_numpy(truth)).float()
    means = targets.T @ labelled / targets.sum(0)[:, None]
    for _ in range(20):
        soft = (-120 * torch.cdist(stream, means) ** 2).softmax(1)
        for _ in range(20):
            soft = F.normalize(F.normalize(soft, p=1, dim=0), p=1, dim=1)
        sums = targets.T @ labelled + soft.T @ stream
        means = means.lerp(sums / (targets.sum(0) + soft.sum(0))[:, None], 0.2)
    return lambda points: torch.cdist(points, means).argmin(1).numpy()


def alpha_tim(labelled, truth, stream, alpha=2):
    """Veilleux et al. 2021: mutual information with alpha-divergences, made for uneven classes."""
    targets = F.one_hot(torch.from_numpy(truth)).float()
    means = (targets.T @ labelled / targets.sum(0)[:, None]).requires_grad_()
    optimizer = torch.optim.Adam([means], 1e-4)

    def logits(points):
        return 40 * (points @ means.T - means.square().sum(1) / 2)

    for _ in range(200):
        soft = logits(stream).softmax(1)
        information = ((soft**alpha).sum(1).mean() - (soft.mean(0) ** alpha).sum()) / (alpha - 1)
        optimizer.zero_grad()
        (F.cross_entropy(logits(labelled), targets) - information).backward()
        optimizer.step()
    return lambda points: logits(points).argmax(1).numpy()


PEERS = {
    "Logistic probe": logistic_probe,
    "LabelSpreading": label_spreading,
    "SelfTraining": self_training,
    "Poisson": poisson_learning,
    "PT-MAP": pt_map,
    "alpha-TIM": alpha_tim,
}
