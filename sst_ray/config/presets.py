"""Each preset is a settings file that the user's own settings are laid over."""

from typing import Any

_PAPER_SGD = {
    "optimizer": "sgd",
    "lr": 0.1,
    "weight_decay": 1e-4,
    "batch": 256,
    "warmup": 0,
    "augment": {"least_area": 0.08},
}
_FIXMATCH_SGD = {**_PAPER_SGD, "steps": 80_400, "lr": 0.03, "weight_decay": 5e-4}

PRESETS: dict[str, dict[str, Any]] = {
    "auto": {},
    "soft": {
        "supervised": {"epochs": 40, "batch": 32, "lr": 5e-4},
        "pretrain": {"epochs": 6, "batch": 64, "lr": 1e-3},
    },
    "paper": {
        "init": "scratch",
        "pseudo_labels": "hard",
        "framing": "centre",
        "crop": 0.875,
        "supervised": {**_PAPER_SGD, "epochs": 150, "drop_every": 60},
        "pretrain": {**_PAPER_SGD, "epochs": 30, "drop_every": 25},
    },
    "fixmatch": {
        "init": "scratch",
        "framing": "centre",
        "crop": 0.875,
        "supervised": _FIXMATCH_SGD,
        "pretrain": _FIXMATCH_SGD,
    },
}

# The paper's three rounds. A shorter stream is cut in the same proportions.
PAPER_ROUNDS: list[dict[str, Any]] = [
    {"model": "resnext50", "images": 1_000_000, "pretrain": {"epochs": 30, "drop_every": 25}},
    {"model": "resnext50", "images": 3_000_000, "pretrain": {"epochs": 20, "drop_every": 15}},
    {"model": "resnext101", "images": 7_000_000, "pretrain": {"epochs": 15, "drop_every": 10, "batch": 128}},
]

# A pixel task's settings are laid over those of the same preset above.
_PIXELNET_SGD = {
    **_PAPER_SGD,
    "lr": 1e-3,
    "weight_decay": 5e-4,
    "batch": 5,
    "augment": {"least_area": 0.5},
}
_SOFT_PIXELS = {
    "supervised": {"epochs": 100, "batch": 8, "lr": 1e-3, "augment": {"least_area": 0.4, "colour": 0.3}},
    "pretrain": {"epochs": 20, "batch": 8, "lr": 1e-3, "augment": {"least_area": 0.4, "colour": 0.3}},
}


def _pixelnet(steps: int, drop_at: int) -> dict[str, Any]:
    return {**_PIXELNET_SGD, "steps": steps, "epochs": steps, "drop_every": drop_at}


PIXEL_PRESETS: dict[tuple[str, str], dict[str, Any]] = {
    ("segment", "soft"): _SOFT_PIXELS,
    ("normals", "soft"): _SOFT_PIXELS,
    ("segment", "paper"): {
        "model": "pixelnet",
        "supervised": _pixelnet(160_000, 100_000),
        "pretrain": _pixelnet(300_000, 250_000),
    },
    ("normals", "paper"): {
        "model": "pixelnet",
        "supervised": _pixelnet(60_000, 50_000),
        "pretrain": _pixelnet(60_000, 50_000),
    },
}


def train_preset(task: str, preset: str) -> dict[str, Any]:
    return PRESETS.get(preset, {}) | PIXEL_PRESETS.get((task, preset), {})


_SIMCLR_VIEWS = {"least_area": 0.08, "colour": 0.4, "hue": 0.1, "colour_chance": 0.8, "grey": 0.2}

CONTINUAL_PRESETS: dict[str, dict[str, Any]] = {
    "auto": {"schedule": {"epochs": 200, "batch": 128, "lr": 1e-3, "augment": {**_SIMCLR_VIEWS, "least_area": 0.25}}},
    "paper": {
        "init": "scratch",
        "model": "resnet18",
        "freeze_norms": False,
        "schedule": {**_PAPER_SGD, "epochs": 1500, "lr": 0.06, "augment": _SIMCLR_VIEWS},
    },
}
