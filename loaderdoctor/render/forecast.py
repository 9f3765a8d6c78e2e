"""The words and cells of a benchmark's forecast for several GPUs. It runs in the supervisor."""

from loaderdoctor.model.throughput import Benchmark, Prediction
from loaderdoctor.model.words import listed, size
from loaderdoctor.render.figures import number

FORECAST_HEADINGS = ("GPUs", "batch", "s/batch", "min/epoch", "workers", "cores", "RAM", "shm", "")


def forecast_title(benchmark: Benchmark) -> str:
    node = benchmark.node
    resources = []
    if node.cores:
        resources.append(f"{node.cores:g} cores")
    if node.memory_bytes:
        resources.append(size(node.memory_bytes))
    where = f"a node with {listed(resources)}" if resources else "this machine"
    batch = "one batch split among the GPUs" if node.split_batch else "a batch for each GPU"
    return f"Predicted for {where}, with {batch}"


def forecast_remark(benchmark: Benchmark) -> str:
    """The sentences under the forecast, on what it assumes and how far it may be off."""
    cores = "keeping the GPUs fed takes" if benchmark.step else "loading uses"
    sentences = [f"Figures are totals over all GPUs, and cores are what {cores}."]
    row = benchmark.forecast[0]
    if row.interval:
        off = row.interval[1] / row.samples_per_second - 1
        sentences.append(f"On hardware like this, the times may be off by {off:.0%}.")
    if benchmark.node.is_elsewhere:
        sentences.append("The node's cores and storage are taken to be as fast as those here.")
    if benchmark.node.split_batch and benchmark.step:
        sentences.append("The step is taken to shrink with its share of the batch.")
    return " ".join(sentences)


def forecast_cells(row: Prediction) -> list[str]:
    """A prediction's figures in the order of FORECAST_HEADINGS, and last whether it fits."""
    lacking = ["shm" if name == "shared memory" else name for name in row.lacking]
    return [
        str(row.gpus),
        f"{row.global_batch:,}",
        number(row.seconds_per_batch),
        number(row.epoch_minutes),
        str(row.gpus * row.workers),
        f"{row.cores:.1f}",
        size(row.memory_bytes),
        size(row.shared_memory_bytes),
        f"lacks {', '.join(lacking)}" if lacking else "fits",
    ]
