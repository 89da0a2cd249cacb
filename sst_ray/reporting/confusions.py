"""A model's confusions, cut down to what can be read: its worst classes, and a matrix about them."""

from collections import Counter
from typing import Any

_MOST_IN_MATRIX = 20


class Confusions:
    def __init__(self, classes: list[str], pairs: list[list[int]]) -> None:
        self.class_count = len(classes)
        self._guesses: dict[str, Counter[str]] = {name: Counter() for name in classes}
        for true, guessed, images in pairs:
            self._guesses[classes[true]][classes[guessed]] = images
        judged = [self._entry(name) for name in classes if self._guesses[name]]
        self.worst_first = sorted(judged, key=lambda entry: (entry["accuracy"], -entry["images"]))

    def matrix(self) -> dict[str, Any]:
        """Of many classes, the worst ones, each beside the class that it is most often taken for."""
        names = list(self._guesses)
        if len(names) > _MOST_IN_MATRIX:
            paired = (name for entry in self.worst_first for name in (entry["name"], entry["taken_for"]))
            names = [name for name in dict.fromkeys(paired) if name is not None][:_MOST_IN_MATRIX]
        rows = []
        for name in names:
            guesses = self._guesses[name]
            cells = [guesses[other] for other in names]
            if len(names) < self.class_count:
                cells.append(guesses.total() - sum(cells))
            rows.append({"name": name, "images": guesses.total(), "cells": cells})
        return {"rows": rows, "whole": len(names) == self.class_count}

    def _entry(self, name: str) -> dict[str, Any]:
        guesses = self._guesses[name]
        taken_for, times = next((pair for pair in guesses.most_common(2) if pair[0] != name), (None, 0))
        images = guesses.total()
        return {
            "name": name,
            "images": images,
            "accuracy": guesses[name] / images,
            "taken_for": taken_for,
            "times": times,
        }
