"""Turns elapsed time into device hours and dollars. Without a price, a cost is None."""

from collections.abc import Callable
from typing import Any

from sst_ray.errors import InputError

Nodes = Callable[[], list[tuple[str | None, bool]]]


class CostTracker:
    def __init__(self, price: float | None, node_prices: dict[str, float]) -> None:
        self.price, self._node_prices = price, {} if price else node_prices
        self.devices = 0
        self._nodes: Nodes | None = None
        self._priced_seconds = self._dollars = 0.0

    def attach(self, devices: int, nodes: Nodes) -> None:
        """From here on, prices by node follow the cluster as it grows and shrinks."""
        self.devices, self._nodes = devices, nodes
        self._reprice()

    def detach(self) -> None:
        self._nodes = None

    def cost(self, seconds: float) -> float | None:
        return None if self.price is None else round(seconds * self.price / 3600, 6)

    def account(self, seconds: float, earlier: dict[str, Any]) -> dict[str, Any]:
        """The totals of this command, which has run for `seconds`, and of those before it."""
        seconds = round(seconds, 2)
        if self.price is not None:
            self._dollars += (seconds - self._priced_seconds) * self.price / 3600
            self._priced_seconds = seconds
            self._reprice()
        before = earlier.get("cost_usd") or self.cost(earlier.get("seconds", 0))
        return {
            "seconds": round(earlier.get("seconds", 0) + seconds, 2),
            "device_hours": round(earlier.get("device_hours", 0) + self.devices * seconds / 3600, 6),
            "cost_usd": None if before is None else round(before + self._dollars, 6),
        }

    def _reprice(self) -> None:
        if self._node_prices and self._nodes:
            self.price = sum(self._price_of(group, "gpu" if gpu else "cpu") for group, gpu in self._nodes())

    def _price_of(self, group: str | None, kind: str) -> float:
        name = group if group in self._node_prices else kind
        if name not in self._node_prices:
            raise InputError(f"`node_prices` has no price for the cluster's {group or kind} nodes. Add `{kind}: USD`.")
        return self._node_prices[name]
