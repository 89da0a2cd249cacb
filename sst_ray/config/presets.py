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
        "crop": 0.875,
        "supervised": {**_PAPER_SGD, "epochs": 150, "drop_every": 60},
        "pretrain": {**_PAPER_SGD, "epochs": 30, "drop_every": 25},
    },
    "fixmatch": {
        "init": "scratch",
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
