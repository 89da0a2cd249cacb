"""One command's work on a sweep folder."""

import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from sst_ray import storage
from sst_ray.config.resolve import yaml_bytes
from sst_ray.config.run import RunSettings
from sst_ray.config.sweep import Point, SweepSettings
from sst_ray.errors import InputError, RunError
from sst_ray.evaluation.scales import SCALES
from sst_ray.keys import keyed
from sst_ray.models.origins import shared_init
from sst_ray.recipes.session import recipe_for, sole_use
from sst_ray.reporting.meter import Meter
from sst_ray.reporting.page import write_report
from sst_ray.reporting.progress import Display
from sst_ray.reporting.summary import Summary
from sst_ray.reporting.words import duration, parameters
from sst_ray.run.migration import mark_format, migrated
from sst_ray.runtime.cluster import connect, node_kinds, node_resources, this_node
from sst_ray.runtime.layout import Layout, plan_layout
from sst_ray.runtime.shared_paths import refuse_unshared
from sst_ray.sweeps.checks import check_trials
from sst_ray.sweeps.ledger import Ledger
from sst_ray.sweeps.search import Search
from sst_ray.sweeps.trial import LAST_STAGES_SECONDS, RESULT, TrialContext, run_trial

_START_SECONDS, _CLOSING_SECONDS = 35, 10
_LEAST_TRIAL_SECONDS = 45
_TICK_SECONDS = 10
_PLACE = {"out", "address", "price", "node_prices", "time", "max_cost", "backend"}


def carry_out_sweep(settings: SweepSettings, extremes: list[RunSettings], started: float) -> dict[str, Any]:
    out, display = settings.out, Display()
    least = _START_SECONDS + _LEAST_TRIAL_SECONDS + _CLOSING_SECONDS
    if (settings.budget or least) < least:
        raise InputError(f"The budget is too small for a sweep. The least that will do is --time {least}s.")
    with storage.writing(out):
        data, files = check_trials(extremes, f"{out}/index")
    meter = Meter(settings.price, settings.node_prices)
    with sole_use(out), connect(settings.address, f"{out}/ray.log") as local:
        from sst_ray.runtime.autoscaling import MOST_GPUS, wait_for_devices
        from sst_ray.sweeps.tuning import plan_slots, run_trials

        workers, at_once = settings.workers or 1, min(settings.trial_count, settings.parallel or settings.trial_count)
        ends = started + (settings.budget or math.inf) - _CLOSING_SECONDS
        if not local:
            most = max(workers, min(MOST_GPUS, workers * at_once))
            wait_for_devices(workers, most, display.say, budget=ends - time.time())
        layout = plan_layout(node_resources(), workers, local, settings.backend)
        refuse_unshared(files, out)
        mark_format(out)
        slots = plan_slots(workers, at_once)
        meter.attach(slots.devices, node_kinds)
        facts: dict[str, Any] = {
            "command": "sweep",
            "metric": recipe_for(extremes[0]).metric,
            "home": ".",
            "trials": [],
            "best": None,
        }
        ledger = Ledger(Summary(out, started, meter, **facts), slots.count)
        storage.write_bytes(f"{out}/trials/.sweep", b"")
        content = settings.model_dump(mode="json", exclude_none=True)
        storage.write_bytes(f"{out}/config.yaml", yaml_bytes(content))
        queue = _Queue(settings, data, ledger, display, slots.threads, layout, ends)
        display.say(f"{settings.trial_count:,} trials, {slots.count} at a time")
        status = "failed"
        try:
            run_trials(queue, slots, f"{out}/ray")
            status = "done" if ledger.publish()["best"] else status
        except KeyboardInterrupt:
            status = "interrupted"
            raise
        finally:
            queue.refresh("interrupted")
            meter.detach()
            ledger.publish(status=status)
            write_report(out)
    if status == "failed":
        reason = next((trial["error"] for trial in ledger.trials.values() if trial["error"]), "The budget ran out.")
        raise RunError(f"No trial gave a model. The first ended with: {reason}")
    return ledger.publish()


@dataclass
class _Queue:
    settings: SweepSettings
    data: str  # changes when the images do
    ledger: Ledger
    display: Display
    threads: int
    layout: Layout
    ends: float
    _running: dict[str, tuple[str, int, Point]] = field(default_factory=dict)
    _ticked: float = 0

    def __post_init__(self) -> None:
        settings = self.settings
        self._sign = SCALES[self.ledger.summary.content["metric"]].sign
        self._identity = storage.digest([settings.model_dump(mode="json", include={"settings", "command"}), self.data])
        searched = settings.model_dump(mode="json", include={"space", "seed"})
        self._search = Search(settings, f"{settings.out}/plans/{storage.digest([self._identity, searched])}.json")
        self._points: Iterator[tuple[int, Point]] = self._search.points()
        self._trial_seconds = self._share_of_budget()

    def next(self, ticket: str) -> Callable[[], None] | None:
        for draw, point in self._points:
            settings = self._settings_at(point)
            name = settings.out.rpartition("/")[2]
            if any(name == other for other, _, _ in self._running.values()):  # a search may draw a point twice
                self._search.tell(draw, None)
                continue
            ended = (storage.read_json(f"{settings.out}/{RESULT}") or {}).get("status")
            if ended in ("done", "stopped") or name in self.ledger.trials:
                self._conclude(name, draw, point, "failed")
            elif (
                self.ends - time.time()
                < min(_LEAST_TRIAL_SECONDS, settings.budget or math.inf) / 2 + LAST_STAGES_SECONDS
            ):
                self.ledger.enter(name, point, "not run")
            else:
                storage.remove(f"{settings.out}/{RESULT}")
                self._running[ticket] = name, draw, point
                self.ledger.enter(name, point, "running")
                race = f"{self.settings.out}/races/{self._identity}-{point.seed}" if self.settings.stop_early else None
                rivals = TrialContext(
                    self.settings.out,
                    self.ends - LAST_STAGES_SECONDS,
                    True,
                    name=name,
                    race=race,
                    sign=self._sign,
                    driver_node=this_node(),
                )
                return partial(run_trial, settings, rivals, self.threads, self.layout.gpus)
        return None

    def ended(self, ticket: str) -> None:
        self._conclude(*self._running.pop(ticket), "failed", "Its process died; ray.log may say why.")
        self.ledger.publish()

    def tick(self) -> None:
        if time.time() - self._ticked > _TICK_SECONDS:
            self._ticked = time.time()
            self.refresh("running")
            self.ledger.publish()

    def refresh(self, status: str) -> None:
        for name, _, point in self._running.values():
            self.ledger.enter(name, point, status)

    def _conclude(self, name: str, draw: int, point: Point, status: str, error: str | None = None) -> None:
        trial = self.ledger.enter(name, point, status, error)
        scored = trial["check"] is not None and trial["status"] != "failed"
        self._search.tell(draw, self._sign * trial["check"] if scored else None)
        score = SCALES[self.ledger.summary.content["metric"]].show(trial["check"])
        outcome = (
            f"{trial['status']}, {score} on validation images, {duration(trial['seconds'])}. {trial['error'] or ''}"
        )
        self.display.say(f"{name} ({parameters(point.params)}): {outcome.strip()}")

    def _settings_at(self, point: Point) -> RunSettings:
        settings = migrated(self.settings.settings_at(point), self.settings.out)
        seconds = min(filter(None, [settings.time, self._trial_seconds]), default=None)
        content = keyed(settings, mode="json", exclude=_PLACE | {"workers", "estimate"})
        name = storage.digest([content, seconds, point.params, self.data])[:8]
        price = self.ledger.summary.meter.price
        changes = {
            "time": seconds,
            "price": price and price / self.ledger.slots,
            "inline": (settings.workers or 1) == 1,
            "backend": self.settings.backend,
            "init": settings.init if self.layout.local else shared_init(settings.init, self.settings.out),
        }
        return settings.but(out=self.ledger.folder(name), **changes)

    def _share_of_budget(self) -> float | None:
        """Each trial's part of the sweep's budget. It is stored, as it is part of what a trial is."""
        settings = self.settings
        url = f"{settings.out}/plans/{self._identity}.json"
        plan = storage.read_json(url)
        if plan is None or settings.budget not in (None, plan["budget"]):
            waves = math.ceil(settings.trial_count / self.ledger.slots)
            share = (
                settings.budget and (settings.budget - _START_SECONDS - _CLOSING_SECONDS - LAST_STAGES_SECONDS) / waves
            )
            plan = {"budget": settings.budget, "trial_seconds": share and max(_LEAST_TRIAL_SECONDS, round(share - 3))}
            storage.write_json(url, plan)
        return plan["trial_seconds"]  # type: ignore[no-any-return]
