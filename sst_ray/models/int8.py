"""A transformer's matrix products in 8 bits, through ONNX Runtime: about twice as fast on recent CPUs."""

import logging
import tempfile
import time
import warnings

import numpy as np
import torch
import torch.nn.functional as F

from sst_ray.models.classifier import Classifier
from sst_ray.models.engine import Embed, Engine

_LEAST_COSINE = 0.97  # between a sample's embeddings in 8 bits and in the engine's own precision


def try_int8(engine: Engine, sample: np.ndarray) -> bool:
    """Switches the engine to 8 bits if, on the sample, that is both faithful and faster."""
    if engine.device.type != "cpu" or not engine.model.description.taps:
        return False
    own_embed = engine.embed
    reference, own_seconds = _timed(engine, sample)
    engine.embed = _quantised(engine.model)
    embeddings, seconds = _timed(engine, sample)
    if seconds > 1.2 * own_seconds or F.cosine_similarity(reference, embeddings).mean() < _LEAST_COSINE:
        engine.embed = own_embed
    return engine.embed is not own_embed


def _timed(engine: Engine, sample: np.ndarray) -> tuple[torch.Tensor, float]:
    engine(sample[:4])
    start = time.perf_counter()
    return torch.from_numpy(engine(sample).embeddings), time.perf_counter() - start


class _Embedder(torch.nn.Module):
    def __init__(self, model: Classifier) -> None:
        super().__init__()
        self.model = model

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        return self.model.embed(inputs)


def _quantised(model: Classifier) -> Embed:
    import onnxruntime
    from onnxruntime.quantization import quantize_dynamic

    example = torch.zeros(2, 3, model.description.size, model.description.size)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1  # the engine runs one stream per core
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        whole, small = f"{folder}/float.onnx", f"{folder}/int8.onnx"
        # The tracing exporter takes 2 s where the default one takes 15.
        axes = {"inputs": {0: "images"}}
        torch.onnx.export(
            _Embedder(model).eval(), (example,), whole, input_names=["inputs"], dynamic_axes=axes, dynamo=False
        )
        logging.disable(logging.WARNING)
        try:
            quantize_dynamic(whole, small, op_types_to_quantize=["MatMul"], per_channel=True)
        finally:
            logging.disable(logging.NOTSET)
        session = onnxruntime.InferenceSession(small, options, providers=["CPUExecutionProvider"])

    together = max(1, (224 // model.description.size) ** 2)

    def embed(inputs: torch.Tensor) -> torch.Tensor:
        # The scale of the activations is shared by a batch, so small batches are more exact. They are no slower.
        parts = [session.run(None, {"inputs": part.contiguous().numpy()})[0] for part in inputs.split(together)]
        return torch.from_numpy(np.concatenate(parts))

    return embed
