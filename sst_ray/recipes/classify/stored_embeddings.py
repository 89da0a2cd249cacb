"""Notes in the index on how a stream was embedded, so that a run with other labels can choose the same way."""

from collections.abc import Iterator

from sst_ray import storage
from sst_ray.planning.job import StoredEmbeddings
from sst_ray.planning.plan import HeadPlan, Network, ProbePlan
from sst_ray.planning.pretrained import backbone_specs, given_size
from sst_ray.recipes.classify.backbone import FrozenBackbone, teachers_folder
from sst_ray.recipes.classify.task import Classification


def leave_note(task: Classification, probes: ProbePlan, plan: HeadPlan) -> None:
    run = task.run
    note = {
        "side": plan.network.side,
        "sizes": [network and network.size for network in (probes.network, probes.larger, plan.network)],
        "larger_is_cheap": probes.larger_is_cheap,
        "int8": plan.int8,
        "given_size": given_size(run.settings),
        "budget": run.clock.budget,
        "gpus": run.stages.runtime.gpus * run.stages.runtime.workers,
    }
    url = f"{teachers_folder(task, plan.network.spec)}/{storage.digest(note)}.json"
    if not storage.exists(url):
        storage.write_json(url, note)


def stored_embeddings(task: Classification) -> Iterator[StoredEmbeddings]:
    """Each way in which some of this run's stream has been embedded."""
    inputs = task.run.inputs
    for spec in backbone_specs(task.run.settings):
        folder = teachers_folder(task, spec)
        for note in (
            storage.read_json(f"{folder}/{name}") for name in storage.names_in(folder) if name.endswith(".json")
        ):
            small, larger, network = (
                size and Network(spec=spec, side=note["side"], size=size, seed=0) for size in note["sizes"]
            )
            index = FrozenBackbone(task, network).index(note["int8"])
            if images := sum(index.count(segment.rows) for segment in inputs.stream):
                how = {key: note[key] for key in ("int8", "given_size", "budget", "gpus")}
                both = ProbePlan(name="baseline", network=small, larger=larger, larger_is_cheap=note["larger_is_cheap"])
                yield StoredEmbeddings(
                    both, network, images=images, missing_labelled=_missing(task, larger or small), **how
                )
                if larger:  # for a budget too short to try both input sizes again
                    one = ProbePlan(name="baseline", network=network)
                    yield StoredEmbeddings(one, network, images=images, missing_labelled=_missing(task, network), **how)


def _missing(task: Classification, network: Network) -> int:
    inputs, index = task.run.inputs, FrozenBackbone(task, network).index()
    return sum(len(rows) - index.count(rows) for rows in (inputs.labeled, inputs.val, inputs.test) if rows is not None)
