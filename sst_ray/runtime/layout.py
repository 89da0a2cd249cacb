"""How many workers a cluster's nodes give, and what each reserves."""

from dataclasses import dataclass

from sst_ray.config.run import Backend
from sst_ray.errors import InputError

Nodes = list[dict[str, float]]  # each one's resources


@dataclass
class WorkerLayout:
    """The number of workers, and the resources of each."""

    workers: int
    gpus: bool
    cpus_each: float  # reserved by a worker and by a model actor; less than they use, so that decoding has room
    threads_each: int
    local: bool  # the cluster is this machine, started by this process
    asked: bool  # the user gave the number of workers
    backend: Backend

    def limited_to(self, nodes: Nodes) -> "WorkerLayout | None":
        """As much of this layout as the nodes allow, on the same kind of device."""
        cores = cores_of(nodes)
        most = gpus_of(nodes) if self.gpus else sum(cores) if self.asked else len(cores)
        usable: Nodes = nodes if self.gpus else [{"CPU": count} for count in cores]
        return plan_layout(usable, min(most, self.workers), self.local, self.backend) if most else None


def plan_layout(nodes: Nodes, workers: int | None, local: bool, backend: Backend = "auto") -> WorkerLayout:
    """Refuses a request that the nodes can never meet."""
    gpus, cores, asked = gpus_of(nodes), cores_of(nodes), workers is not None
    if gpus:
        if (workers or gpus) > gpus:
            raise InputError(f"--workers {workers} needs {workers} GPUs, but the cluster has {gpus}. Ask for fewer.")
        return WorkerLayout(workers or gpus, True, 0, 1, local, asked, backend)
    if not cores:
        raise InputError("The cluster has no node with a CPU or a GPU. Add one, or let its autoscaler do so.")
    workers = workers or len(cores)
    if workers > sum(cores):
        raise InputError(f"--workers {workers} needs {workers} CPUs, but the cluster has {sum(cores)}. Ask for fewer.")
    threads = most_threads(cores, workers)
    return WorkerLayout(workers, False, threads / 4 if threads < 4 else threads // 4, threads, local, asked, backend)


def most_threads(cores: list[int], processes: int) -> int:
    """The threads that each of so many processes can have on nodes with these cores, or 0 if they do not fit."""
    fitting = (count for count in range(1, max(cores) + 1) if sum(node // count for node in cores) >= processes)
    return max(fitting, default=0)


def gpus_of(nodes: Nodes) -> int:
    return int(sum(node.get("GPU", 0) for node in nodes))


def cores_of(nodes: Nodes) -> list[int]:
    """The number of CPUs of each node that has any."""
    return [int(node["CPU"]) for node in nodes if node.get("CPU", 0) >= 1]
