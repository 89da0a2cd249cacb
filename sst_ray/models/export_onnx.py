"""A model as one ONNX graph, from pixels of any size to calibrated scores."""

import io
import warnings

import onnx
import onnxruntime
import torch

from sst_ray.data.images.decode import Framing
from sst_ray.errors import InputError
from sst_ray.models.classifier import Classifier
from sst_ray.models.export_common import Activation, metadata, require_same_scores

_MOST_BYTES = 2_000_000_000  # of one protocol buffer
_OPSET = 17
_REMEDY = "Use --format timm."


def onnx_bytes(model: Classifier, activation: Activation) -> bytes:
    description = model.description
    if not description.classes:
        raise InputError(f"This is a backbone with no classes, so it has no scores to export. {_REMEDY}")
    if sum(tensor.nbytes for tensor in model.state_dict().values()) > _MOST_BYTES:
        raise InputError(f"{description.architecture} is over the 2 GB that one ONNX file can hold. {_REMEDY}")
    traced = io.BytesIO()
    try:
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(
                _PixelsToScores(model, activation).eval(),
                (torch.zeros(2, 48, 64, 3, dtype=torch.uint8),),
                traced,  # type: ignore[arg-type]
                input_names=["images"],
                output_names=["scores", "embeddings", "unknown"],
                dynamic_axes={
                    "images": {0: "batch", 1: "height", 2: "width"},
                    "scores": {0: "batch"},
                    "embeddings": {0: "batch"},
                    "unknown": {0: "batch"},
                },
                opset_version=_OPSET,
                dynamo=False,  # tracing is several times quicker
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error).splitlines()[0]
        raise InputError(f"{description.architecture} cannot be written as ONNX: {cause} {_REMEDY}") from error
    graph = onnx.load_from_string(traced.getvalue())
    onnx.helper.set_model_props(graph, metadata(description))
    content: bytes = graph.SerializeToString()
    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    require_same_scores(
        model, activation, lambda pixels: torch.tensor(session.run(None, {"images": pixels.numpy()})[0]), _REMEDY
    )
    return content


class _PixelsToScores(torch.nn.Module):
    def __init__(self, model: Classifier, activation: Activation) -> None:
        super().__init__()
        self.model, self.activation = model, activation

    def forward(self, images: torch.Tensor) -> tuple[torch.Tensor, ...]:
        model, description = self.model, self.model.description
        embeddings = model.embed(model.prepare(_to_square(images, description.read_size, description.framing)))
        return (
            self.activation(model.head(embeddings) / description.temperature),
            embeddings,
            model.is_unknown(embeddings),
        )


def _to_square(images: torch.Tensor, size: int, framing: Framing) -> torch.Tensor:
    """`data.decode.to_square` as two matrix products: ONNX's Resize cannot cut a box as Pillow does."""
    height, width = torch._shape_as_tensor(images)[1:3].float().unbind()
    planes = images.permute(0, 3, 1, 2).float()
    for length in (width, height):
        side = length if framing == "whole" else torch.minimum(height, width)
        planes = (planes @ _bilinear_weights(length, side, size) + 0.5).floor().transpose(2, 3)  # 8 bits each pass
    return planes.permute(0, 2, 3, 1).reshape(-1, size, size, 3)


def _bilinear_weights(length: torch.Tensor, side: torch.Tensor, size: int) -> torch.Tensor:
    """(length, size): each input pixel's share in each output pixel, for the middle `side` of `length` pixels."""
    scale = side / size
    centres = (length - side) / 2 + (torch.arange(size) + 0.5) * scale
    distances = (torch.arange(length).float()[:, None] + 0.5 - centres).abs()  # type: ignore[call-overload]
    weights = (1 - distances / scale.clamp(min=1)).clamp(min=0)
    return weights / weights.sum(0)
