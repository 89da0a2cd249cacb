"""New models: from scratch, from the model hub, from a weights file or from an earlier run."""

import difflib
import logging
import tempfile
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import timm
import torch
from timm.models import ResNet, VisionTransformer
from timm.models.vision_transformer import checkpoint_filter_fn

from sst_ray import storage
from sst_ray.errors import InputError
from sst_ray.models.classifier import Classifier
from sst_ray.models.delivery import DESCRIPTION, WEIGHTS, model_file
from sst_ray.models.dense import DenseNetwork
from sst_ray.models.description import Description
from sst_ray.models.network import Network, make_backbone
from sst_ray.models.store import assemble, copy_model, find_model, load_description, load_network

_ALIASES = {
    "pixelnet": "vgg16_bn",
    "resnext50": "resnext50_32x4d",
    "resnext101": "resnext101_32x8d",
    "dinov2-small": "vit_small_patch14_dinov2",
    "dinov2-base": "vit_base_patch14_dinov2",
    "dinov2-large": "vit_large_patch14_dinov2",
}
_PLAIN = {"mean": timm.data.IMAGENET_DEFAULT_MEAN, "std": timm.data.IMAGENET_DEFAULT_STD}


def shared_init(init: str, home: str) -> str:
    """`init` as all nodes can read it. A local file or model is copied into `home`, which they all reach."""
    if init in ("scratch", "pretrained") or not storage.is_local(init):
        return init
    is_file = init.endswith(".safetensors")
    weights = storage.read_bytes(init if is_file else model_file(find_model(init), WEIGHTS))
    copy = f"{home}/init/{storage.digest_bytes(weights)}" + ".safetensors" * is_file
    if is_file and not storage.exists(copy):
        storage.write_bytes(copy, weights)
    elif not is_file and not storage.exists(f"{copy}/{DESCRIPTION}"):
        copy_model(find_model(init), copy)
    return copy


@dataclass(frozen=True)
class ModelSpec:
    """An architecture and where its first weights come from."""

    architecture: str
    init: str  # "scratch", "pretrained", or the URL of a safetensors file or a model folder
    coarse: bool = False  # from scratch, a ResNet's stem shrinks small images twice as much, for a quarter of the work

    @classmethod
    def of(cls, name: str | None, init: str, default: str = "resnet18") -> "ModelSpec":
        if init not in ("scratch", "pretrained") and not init.endswith(".safetensors"):
            if init.endswith((".pt", ".pth", ".bin", ".ckpt", ".pkl")):
                raise InputError(f"--init {init} is a pickle, which can run code. Convert it to .safetensors.")
            init = find_model(init)
            stored = load_description(init).architecture
            if name and _ALIASES.get(name, name).partition(".")[0] != stored.partition(".")[0]:
                raise InputError(f"--init {init} is a {stored}, but the model asked for is {name}. Make them agree.")
            name = stored
        elif init.endswith(".safetensors") and not storage.exists(init):
            raise InputError(f"--init {init} cannot be loaded: there is no such file. Check the path.")
        name = _ALIASES.get(name or default, name or default)
        if not timm.is_model(name) or ":" in name or ("." in name and name not in timm.list_pretrained(name)):
            near = difflib.get_close_matches(name, [*_ALIASES, *timm.list_models()])
            raise InputError(f"Unknown model {name!r}. Give a timm name, such as {', '.join(near or ['resnet18'])}.")
        return cls(name, init)

    @property
    def identity(self) -> object:
        """Changes when the weights do."""
        if self.init in ("scratch", "pretrained"):
            return [self.architecture, self.init]
        file = model_file(self.init, WEIGHTS) if self._stored else self.init
        return [self.architecture, storage.digest_bytes(storage.read_bytes(file))]

    @cached_property
    def _stored(self) -> Description | None:
        from_folder = self.init not in ("scratch", "pretrained") and not self.init.endswith(".safetensors")
        return load_description(self.init) if from_folder else None

    @cached_property
    def _on_meta_device(self) -> torch.nn.Module:
        with torch.device("meta"):
            return timm.create_model(self.architecture)

    @property
    def patch(self) -> int | None:
        """The side of a patch, if this is a plain vision transformer."""
        vit = self._on_meta_device
        return int(vit.patch_embed.patch_size[0]) if isinstance(vit, VisionTransformer) else None

    @property
    def depth(self) -> int:
        return len(self._on_meta_device.blocks) if isinstance(self._on_meta_device, VisionTransformer) else 0

    def suitable_size(self, side: int) -> int:
        """An input size for images whose side is about `side`. Pretrained filters want small images enlarged."""
        config = timm.get_pretrained_cfg(self.architecture)
        if config and config.fixed_input_size and not self.patch:
            return config.input_size[-1]
        if self.patch:
            return self.patch * round(min(224, max(side, 8 * self.patch)) / self.patch)
        is_resnet = isinstance(self._on_meta_device, ResNet)
        return min(224, max(side, 16 if self.init == "scratch" and is_resnet else 64))

    def describe(self, classes: list[str], side: int, size: int | None = None, crop: float = 1.0) -> Description:
        size = size or self.suitable_size(side)
        if self.patch:
            size = self.patch * max(1, round(size / self.patch))
        config = timm.get_pretrained_cfg(self.architecture)
        stem_stride = self._stored.stem_stride if self._stored else None
        if self.init == "scratch" and isinstance(self._on_meta_device, ResNet) and size <= 64:
            stem_stride = (2 if size <= 32 else None) if self.coarse and size > 16 else 1 if size <= 32 else 2
        crop = crop if side * crop >= size else 1.0  # small images have no margin to spare
        return Description.model_validate(
            {
                "architecture": self.architecture,
                "classes": classes,
                "framing": "whole",
                "read_size": min(side, round(size / crop)),
                "crop": crop,
                "size": size,
                "stem_stride": stem_stride,
                **({"mean": config.mean, "std": config.std} if config else _PLAIN),
            }
        )

    def build(self, description: Description, seed: int) -> Network:
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(seed)
            model = assemble(description, self._backbone(description))
        if isinstance(model, Classifier):
            if self.init != "scratch":
                torch.nn.init.zeros_(model.head.weight)  # a random head would send noise into good features
            torch.nn.init.zeros_(model.head.bias)
        elif self._stored and self._stored.encoding:
            assert isinstance(model, DenseNetwork)
            is_same_task = (self._stored.task, self._stored.classes) == (description.task, description.classes)
            own = [model.backbone, *([] if is_same_task else model.output_layers)]
            left = tuple(f"{name}." for name, module in model.named_modules() if module in own)
            stored = load_network(self.init).state_dict()
            model.load_state_dict({name: v for name, v in stored.items() if not name.startswith(left)}, strict=False)
        return model.eval()

    def _backbone(self, description: Description) -> torch.nn.Module:
        if self.init == "scratch":
            return make_backbone(description)
        if self._stored:
            backbone, weights = make_backbone(description), load_network(self.init).backbone.state_dict()
            if isinstance(backbone, VisionTransformer):
                weights = checkpoint_filter_fn(weights, backbone)  # resamples the position embedding
            backbone.load_state_dict(weights)
            return backbone
        file = None if self.init == "pretrained" else self.init
        logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
        try:
            if file is None:
                return make_backbone(description, pretrained=True)
            with tempfile.TemporaryDirectory() as scratch:  # timm reads local files only
                (local := Path(scratch, WEIGHTS)).write_bytes(storage.read_bytes(file))
                return make_backbone(description, pretrained=True, weights_file=str(local))
        except Exception as error:  # the hub client, its transport and the weights loader each have their own
            cause = " ".join(str(error).split())[:300]
            if file:
                raise InputError(
                    f"--init {file} cannot be loaded into {self.architecture}: {cause} "
                    "Name its architecture with --model."
                ) from error
            raise InputError(
                f"The pretrained weights of {self.architecture} cannot be downloaded: {cause} "
                "Connect to the model hub, or use --init FILE.safetensors or --init scratch."
            ) from error
