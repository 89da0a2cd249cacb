"""What people would do without sst-ray: fine-tune a pretrained ResNet-18, or fit a linear probe on DINOv2."""

import math
import time

import numpy as np
import timm
import torch
import torch.nn.functional as F
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV

from sst_ray import devices
from sst_ray.config.schedule import Augment
from sst_ray.methods.augmentation.augment import RANDOMS_PER_IMAGE, augment

MEAN, STD = (255 * torch.tensor(v).view(1, 3, 1, 1) for v in ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)))
DTYPE = devices.compute_dtype(torch.device("cpu"))


def network_input(images, size):
    resized = F.interpolate((images - MEAN) / STD, size, mode="bicubic")
    return resized.contiguous(memory_format=torch.channels_last)


@torch.inference_mode()
def outputs(model, pixels, size):
    model = model.eval().to(DTYPE)
    batches = (network_input(batch.permute(0, 3, 1, 2).float(), size) for batch in torch.from_numpy(pixels).split(16))
    return torch.cat([model(batch.to(DTYPE)).float() for batch in batches]).numpy()


def fine_tune(pixels, labels, test_pixels, cpu_seconds, seed, flip=True, pretrained=True):
    """AdamW with a cosine, crops and flips, label smoothing, bf16 and channels_last, at 64 px or the images' size.

    It is paced by CPU time on one thread, so it gets at least the work that its share of cores could do, however busy
    the machine is.
    """
    torch.set_num_threads(1)
    torch.manual_seed(seed)
    devices.keep_freed_memory()
    random, size = np.random.default_rng(seed), max(64, pixels.shape[1])
    model = timm.create_model("resnet18.a1_in1k", pretrained, num_classes=int(labels.max()) + 1)
    model = model.to(memory_format=torch.channels_last).train()
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.05, fused=True)
    start = time.process_time()
    while (done := (time.process_time() - start) / cpu_seconds) < 1:
        optimizer.param_groups[0]["lr"] = 1e-3 * min(1, 0.01 + done / 0.05) * (1 + math.cos(math.pi * done)) / 2
        chosen = random.choice(len(labels), 64, replace=len(labels) < 64)
        views = augment(
            torch.from_numpy(pixels[chosen]),
            random.random((64, RANDOMS_PER_IMAGE)),
            size,
            Augment(colour=0.1, flip=flip),
        )
        with torch.autocast("cpu", DTYPE, enabled=torch.float32 != DTYPE):
            loss = F.cross_entropy(
                model(network_input(views, size)), torch.from_numpy(labels[chosen]), label_smoothing=0.1
            )
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return outputs(model, test_pixels, size).argmax(1)


def linear_probe(pixels, labels, test_pixels):
    """Logistic regression on the class token of DINOv2-small at 224 px, its penalty chosen by cross-validation."""
    devices.keep_freed_memory()
    model = timm.create_model("vit_small_patch14_dinov2.lvd142m", True, img_size=224)
    folds = int(np.clip(np.bincount(labels).min(), 2, 5))
    search = GridSearchCV(LogisticRegression(max_iter=500), {"C": [0.003, 0.01, 0.1, 1]}, cv=folds)
    return search.fit(outputs(model, pixels, 224), labels).predict(outputs(model, test_pixels, 224))
