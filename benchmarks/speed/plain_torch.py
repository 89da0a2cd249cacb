"""ImageFolder and DataLoader, in fp32."""

import warnings

from torch.utils.data import DataLoader, Subset
from torchvision.datasets import ImageFolder

from benchmarks.speed.peer_parts import label, new_model, train_steps, transform_for
from benchmarks.speed.timing import Pass, fastest, rate_of
from benchmarks.speed.workloads import PLAIN, Workload


def prepare(workload: Workload) -> tuple[int, Pass]:
    """The best number of loader workers, and a pass with that many."""
    folder = ImageFolder(workload.folder, transform_for(workload))
    place = {path: at for at, (path, _) in enumerate(folder.samples)}
    training = workload.task == "train"
    model = new_model().train(training)

    def measure(workers: int, count: int) -> float:
        files = Subset(folder, [place[path] for path in workload.paths(count)])
        loader = DataLoader(files, workload.batch, shuffle=training, num_workers=workers)
        if training:
            return rate_of(train_steps(model, loader))
        if workload.task == "label":
            return rate_of(len(label(model, images)) for images, _ in loader)
        return rate_of(len(images) for images, _ in loader)

    warnings.filterwarnings("ignore", "This DataLoader will create")  # more workers than cores are tried on purpose
    cores = workload.cores
    counts = (cores, 2 * cores) if workload.task == "decode" else (0, cores // 2, cores)
    return fastest(measure, counts, workload.images[PLAIN])
