"""The tuned model on ready tensors: the rate of a pipeline whose data cost nothing."""

from concurrent.futures import ThreadPoolExecutor

import torch

from benchmarks.speed.peer_parts import DTYPE, label, new_model, train_steps, tuned_for_labels
from benchmarks.speed.timing import Pass, fastest, rate_of
from benchmarks.speed.workloads import ALONE, CLASSES, Workload


def prepare(workload: Workload) -> Pass:
    shape = (workload.batch, 3, workload.size, workload.size)
    images = torch.randn(shape).to(DTYPE, memory_format=torch.channels_last)
    return (_training if workload.task == "train" else _labelling)(workload, images)


def _training(workload: Workload, images: torch.Tensor) -> Pass:
    model = new_model().to(memory_format=torch.channels_last)
    steps = workload.images[ALONE] // workload.batch

    def measure() -> float:
        # New targets at each step: a memorised batch has vanishing gradients, and denormal numbers are slow.
        batches = ((images, torch.randint(len(CLASSES), [workload.batch])) for _ in range(steps))
        return rate_of(train_steps(model, batches, DTYPE, fused=True))

    return measure


def _labelling(workload: Workload, images: torch.Tensor) -> Pass:
    """With BatchNorm folded, on the better of one stream over all cores and one stream for each."""
    model = tuned_for_labels(new_model())

    def measure(streams: int, count: int) -> float:
        torch.set_num_threads(workload.cores // streams)
        try:
            with ThreadPoolExecutor(streams) as pool:
                batches = [images] * (count // workload.batch)
                return rate_of(map(len, pool.map(lambda batch: label(model, batch), batches)))
        finally:
            torch.set_num_threads(workload.cores)

    return fastest(measure, (1, workload.cores), workload.images[ALONE])[1]
