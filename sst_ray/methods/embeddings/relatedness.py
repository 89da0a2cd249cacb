"""A linear filter for the images of the stream that could be images of the task."""

import torch

from sst_ray.methods.embeddings.linear import Head

_LEAST_LABELS = 8  # fewer cannot show where a class ends, so the stream is taken whole or not at all
_LEAST_SHARE = 0.25  # of it, that must then look related


def relatedness(labelled: torch.Tensor, stream: torch.Tensor) -> Head | None:
    """A head whose one output is positive for related images, or None if the stream looks like the labelled set.

    Its direction is Fisher's discriminant between the two sets, and its threshold a low quantile of the labelled one.
    """
    count = len(labelled)
    covariance = torch.cat([stream, labelled]).T.cov().reshape(stream.shape[1], -1)
    precision = torch.linalg.inv(covariance + (10 * covariance.diagonal().mean() + 1e-9) * torch.eye(len(covariance)))
    centre, gap = stream.mean(0), labelled.mean(0) - stream.mean(0)
    # Each labelled image is scored along the direction that the others give, as a new image would be.
    gaps = (count * gap - (labelled - centre)) / (count - 1)
    own = ((labelled - centre) @ precision * gaps).sum(1)
    direction = precision @ gap
    if ((stream - centre) @ direction < own.quantile(0.1)).float().mean() < 0.2:
        return None
    threshold = torch.minimum(own.quantile(0.02), own.mean() - 2 * own.std())
    head = Head(direction[:, None], (-centre @ direction - threshold)[None])
    if count >= _LEAST_LABELS:
        return head
    return None if (head(stream) > 0).float().mean() >= _LEAST_SHARE else head.scaled(0)
