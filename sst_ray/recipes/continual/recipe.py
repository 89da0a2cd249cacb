"""The parts of continual learning: screening a task's images, training on them, and probing the result."""

from collections.abc import Iterator

import pyarrow as pa
import torch

from sst_ray.config.continual import JOINT_METHODS, ContinualSettings
from sst_ray.data.images.load import typical_side
from sst_ray.data.rows import counts
from sst_ray.data.streaming.stream import Segment
from sst_ray.engine.fit import Fit
from sst_ray.engine.predictor import SCREENING, Outputs
from sst_ray.errors import InputError, RunError
from sst_ray.evaluation.representations import has_collapsed
from sst_ray.models.description import Description
from sst_ray.planning.continual import COLLAPSE_SAMPLE, schedule_for
from sst_ray.planning.job import Findings, Job
from sst_ray.planning.plan import FitPlan, Network, RoundPlan, StartPlan, TaskPlan
from sst_ray.recipes.continual.history import History
from sst_ray.recipes.continual.inputs import ContinualInputs, ContinualRun
from sst_ray.recipes.continual.probing import Probing
from sst_ray.run.labelling import pseudo_labels
from sst_ray.run.rounds import planned_rounds, set_deadlines
from sst_ray.tasks.targets import matrix


class ContinualRecipe:
    """A backbone is known by its model's key."""

    _initial: str
    _probing: Probing

    def __init__(self, run: ContinualRun) -> None:
        self.run, self._findings, self._history = run, Findings(), History(run)
        self._segments: list[Segment] = []  # so far
        self._tables: list[pa.Table] = []

    def tasks(self) -> Iterator[RoundPlan]:
        run, first = self.run, self.run.plan.phases[0]

        def job() -> Job:
            side = (
                first.rounds[0].network.side if first.rounds else first.decisions.get("side")
            )  # its images may be gone
            return job_of(run.settings, run.inputs, side)

        return planned_rounds(run, job, self._findings)

    def initial(self, plan: RoundPlan) -> str:
        assert isinstance(plan, StartPlan)
        run, network = self.run, plan.network
        self._initial = run.models.create(network.spec, _describe(network), network.seed)
        segments = [segment for phase in run.plan.phases for segment in phase.segments]
        self._probing = Probing.of(run, self._initial, _task_classes(run.inputs, segments))
        if plan.probe_images is not None:
            self._probing.keep_within(plan.probe_images)
        return self._initial

    def images(self, plan: RoundPlan) -> pa.Table:
        """Without the unreadable ones, and those that judge the model."""
        run, settings = self.run, self.run.settings
        screen = run.stages.prediction(f"{plan.name}/screen", self._initial, run.plan.rows(plan.slices[0]), SCREENING)
        gone = [earlier for earlier in self._segments if earlier.deleted > len(earlier.rows) / 2]
        if gone and (settings.method in JOINT_METHODS or settings.intransigence) and not screen.record():
            cause = "`intransigence`" if settings.intransigence else f"--method {settings.method}"
            raise InputError(
                f"{cause} trains on all tasks so far, but the images of {gone[0].source} are gone. Restore them, or "
                "use a method that needs only the new task, such as pfr."
            )
        run.stages.on_workers(screen)
        self._segments.append(run.plan.current.segments[plan.slices[0].segment])
        self._tables.append(pseudo_labels(run, screen))
        return self._tables[-1]

    def learn(self, previous: str, images: pa.Table, plan: RoundPlan) -> str:
        run, method = self.run, self.run.settings.method
        trained_on = pa.concat_tables(self._tables) if method in JOINT_METHODS else images
        fits = self._fits(plan.fits, self._initial if method == "joint" else previous, trained_on, plan.reserve)
        sample = images.take(list(range(0, len(images), -(-len(images) // COLLAPSE_SAMPLE))))
        features = [
            run.stages.prediction(f"{plan.name}/{name}", model, sample, Outputs(top=0, embedding=True))
            for name, model in (("features", fits[-1].key), ("features-at-start", self._initial))
        ]
        run.stages.on_workers(*fits, *features)
        if has_collapsed(*(torch.from_numpy(matrix(each.result(["embedding"]), "embedding")) for each in features)):
            kept = "model/ is that of the task before" if plan.number > 1 else "no model is delivered"
            message = (
                f"The representation collapsed in {plan.name}: its images all get nearly the same features, so {kept}."
            )
            run.summary.content["notes"].append(message)
            raise RunError(f"{message} Lower schedule.lr or --strength, or try another --objective.")
        return fits[-1].key

    def probe(self, backbone: str, plan: RoundPlan) -> None:
        run, before = self.run, self.run.summary.worked
        scores = self._probing.scores(plan.name, backbone)
        if not isinstance(plan, TaskPlan):  # the starting backbone's probe is the floor
            self._findings.probe_seconds = run.summary.worked - before
            return self._history.add(plan.name, backbone, scores)
        if self._probing.task_classes and (run.settings.method == "joint" or plan.reference_fits):
            reference = self._probing.scores(f"{plan.name}/joint", self._joint(plan)) if plan.reference_fits else scores
            self._history.references.append(reference["probe"]["tasks"][plan.number - 1])
        self._history.add(plan.name, backbone, scores)
        self._history.publish({segment.source for segment in self._segments})
        if probe := scores.get("probe"):
            run.context.milestone(plan.number / len(run.inputs.stream), probe["check"], probe["check_error"])

    def conclude(self, backbone: str) -> None:
        gain = self.run.summary.content["gain"]
        if gain and gain["measurable"] and gain["accuracy"] < 0 and self.run.settings.init == "scratch":
            self.run.monitor.note(
                "The probe is below that of the untrained backbone. Train for longer, or lower schedule.lr."
            )

    def _joint(self, plan: TaskPlan) -> str:
        fits = self._fits(plan.reference_fits, self._initial, pa.concat_tables(self._tables), plan.reference_reserve)
        for fit in fits:  # only now, so that its seed and key are those of --method joint, which a sweep can share
            fit.name = fit.name.replace("/", "/joint-")
        self.run.stages.on_workers(*fits)
        return fits[-1].key

    def _fits(self, plans: list[FitPlan], start: str, images: pa.Table, reserve: float) -> list[Fit]:
        fits = []
        for plan in plans:
            schedule = schedule_for(plan, len(images))
            fits.append(
                self.run.stages.fit(
                    plan.name, start, [images], schedule, objective=plan.objective, options=plan.options
                )
            )
            start = fits[-1].key
        set_deadlines(self.run, fits, plans, reserve)
        return fits


def job_of(settings: ContinualSettings, inputs: ContinualInputs, side: int | None = None) -> Job:
    transfer = sum(len(rows) for probe in inputs.transfer.values() for rows in probe.parts.values())
    return Job(
        settings=settings,
        describe=_describe,
        side=side or typical_side(inputs.stream[0].rows, settings.framing),
        classes=len(inputs.classes),
        labelled=len(inputs.labeled or []),
        probed=inputs.labelled_count + transfer,
        has_task_classes=bool(_task_classes(inputs, inputs.stream)),
    )


def _describe(network: Network) -> Description:
    return network.spec.describe([], network.side, network.size)


def _task_classes(inputs: ContinualInputs, segments: list[Segment]) -> list[list[str]]:
    """The probe's classes that each task's images have, if every task has some."""
    found = [sorted(set(counts(segment.rows["label"])) & set(inputs.classes)) for segment in segments]
    return found if all(found) else []
