"""A backbone in 8 bits, through ONNX Runtime: about twice as fast on recent CPUs, and trusted only after a trial."""

import copy
import itertools
import logging
import tempfile
import time
import warnings
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from sst_ray.models.classifier import Classifier
from sst_ray.tasks.image_predictor import Approximation, BatchOutputs, Embed, ImagePredictor

SAMPLE_IMAGES = 320
_CALIBRATING = 5  # one image in so many of the sample sets the scales, and the others test the result
_LEAST_JOB_SECONDS = 15
_LEVELS = 127
_LEAST_COSINE = 0.97
_LITTLE_ACCURACY_LOST, _MOST_ACCURACY_LOST = 0.0005, 0.0015  # the second, where no share reaches the first
_SHARES_DONE_AGAIN = (0.08, 0.12, 0.18, 0.25, 0.35)  # a sample is too small to show that fewer would do
_CONFIDENT, _LEAST_AGREEMENT = 0.8, 0.995


def same_embeddings(own: BatchOutputs, quantised: BatchOutputs) -> bool:
    cosines = F.cosine_similarity(torch.from_numpy(own.embeddings), torch.from_numpy(quantised.embeddings))
    return bool(cosines.mean() >= _LEAST_COSINE)


def same_labels(own: BatchOutputs, quantised: BatchOutputs, most_lost: float = _MOST_ACCURACY_LOST) -> bool:
    """If the model's scores are the chances of being right, a changed label loses the gap between two of them."""
    best = own.scores.max(1)
    lost = best - own.scores[np.arange(len(best)), quantised.scores.argmax(1)]
    confident = lost[best > _CONFIDENT]
    return bool(lost.mean() <= most_lost and (confident == 0).sum() >= _LEAST_AGREEMENT * len(confident))


def is_worth_trying(predictor: ImagePredictor, pixels: np.ndarray, images: int) -> bool:
    """Whether a job of so many images is long enough for the trial."""
    if images < 8 * SAMPLE_IMAGES:
        return False
    return images * _timed(predictor, pixels[:32], predictor.embed)[1] > _LEAST_JOB_SECONDS * torch.get_num_threads()


def try_int8(predictor: ImagePredictor, sample: np.ndarray, for_labels: bool) -> bool:
    """Gives the predictor 8 bits as its approximation if, on the sample, that is both faithful and faster.

    For labels, the least sure images may be left to the predictor's own precision, as those are the ones that change.
    """
    calibrating = np.arange(len(sample)) % _CALIBRATING == 0
    own, own_seconds = _timed(predictor, sample[~calibrating], predictor.embed)
    try:
        embed = _quantised(predictor.model, predictor.model.prepare(torch.from_numpy(sample[calibrating])))
    except Exception:  # ONNX lacks some of timm's operations, and each tool has its own errors for that
        return False
    approximate, seconds = _timed(predictor, sample[~calibrating], embed)
    if not for_labels:
        if seconds < 1.1 * own_seconds and same_embeddings(own, approximate):
            predictor.approximation = Approximation(embed)
        return predictor.approximation is not None
    shares = [share for share in _SHARES_DONE_AGAIN if seconds + share * own_seconds < own_seconds]
    margins = approximate.margins()
    for most_lost, share in itertools.product((_LITTLE_ACCURACY_LOST, _MOST_ACCURACY_LOST), shares):
        margin = float(np.quantile(margins, share))
        corrected = np.where(margins[:, None] < margin, own.scores, approximate.scores)
        if same_labels(own, approximate._replace(scores=corrected), most_lost):
            predictor.approximation = Approximation(embed, margin)
            return True
    return False


def _timed(predictor: ImagePredictor, sample: np.ndarray, embed: Embed) -> tuple[BatchOutputs, float]:
    """With the CPU's seconds for each image, which decoding in other processes does not disturb.

    The first call with a new shape builds kernels, so the better of two counts.
    """
    parts, seconds = [], []
    for part in np.array_split(sample, 2):
        start = time.process_time()
        parts.append(predictor.outputs(part, embed))
        seconds.append((time.process_time() - start) / len(part))
    return BatchOutputs(*map(np.concatenate, zip(*parts, strict=True))), min(seconds)


class _Embedder(torch.nn.Module):
    def __init__(self, model: Classifier) -> None:
        super().__init__()
        self.model = model

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        return self.model.embed(
            inputs.permute(0, 3, 1, 2)
        )  # channels last, as the predictor and 8-bit kernels have them


class _Calibration:
    def __init__(self, inputs: torch.Tensor) -> None:
        self._batches = iter(inputs.split(8))

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(map(_as_input, self._batches), None)


def _as_input(inputs: torch.Tensor) -> dict[str, np.ndarray]:
    return {"inputs": inputs.permute(0, 2, 3, 1).contiguous().numpy()}


def rounded_kernels(weight: torch.Tensor) -> torch.Tensor:
    """To 8 bits, keeping each kernel's sum, as neighbouring inputs are alike (SQuant, Guo et al. 2022)."""
    step = weight.abs().amax((1, 2, 3), keepdim=True).clamp(min=1e-20) / _LEVELS
    exact = (weight / step).flatten(2)
    fractions = exact - exact.floor()
    raised = fractions.argsort(descending=True).argsort() < fractions.sum(2, keepdim=True).round()
    return (exact.floor() + raised).clamp(-_LEVELS, _LEVELS).reshape(weight.shape) * step


def _quantised(model: Classifier, calibration: torch.Tensor) -> Embed:
    """Convolutions get fixed scales. A transformer's values vary too much for those, and are scaled as they come."""
    import onnxruntime
    from onnxruntime import quantization

    weights = [parameter for parameter in model.backbone.parameters() if parameter.ndim > 1]
    is_convolutional = 2 * sum(part.numel() for part in weights if part.ndim == 4) > sum(map(torch.numel, weights))
    if is_convolutional:
        model = copy.deepcopy(model)
        for kernels in (parameter for parameter in model.backbone.parameters() if parameter.ndim == 4):
            kernels.data = rounded_kernels(kernels.data)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1  # the predictor runs one stream per core
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        whole, small = f"{folder}/float.onnx", f"{folder}/int8.onnx"
        # The tracing exporter takes 2 s where the default one takes 15.
        names: dict[str, Any] = {"input_names": ["inputs"], "dynamic_axes": {"inputs": {0: "images"}}}
        example = calibration[:2].permute(0, 2, 3, 1)
        torch.onnx.export(_Embedder(model).eval(), (example,), whole, dynamo=False, **names)
        logging.disable(logging.WARNING)
        try:
            if is_convolutional:
                unsigned = quantization.QuantType.QUInt8
                reader = _Calibration(calibration)
                quantization.quantize_static(whole, small, reader, per_channel=True, activation_type=unsigned)
            else:
                quantization.quantize_dynamic(whole, small, op_types_to_quantize=["MatMul"], per_channel=True)
        finally:
            logging.disable(logging.NOTSET)
        session = onnxruntime.InferenceSession(small, options, providers=["CPUExecutionProvider"])

    # A scale that is found on the way is shared by a batch, so small batches are more exact. They are no slower.
    together = max(1, (224 // model.description.size) ** 2) * (2 if is_convolutional else 1)

    def embed(inputs: torch.Tensor) -> torch.Tensor:
        parts = [session.run(None, _as_input(part))[0] for part in inputs.split(together)]
        return torch.from_numpy(np.concatenate(parts))

    return embed
