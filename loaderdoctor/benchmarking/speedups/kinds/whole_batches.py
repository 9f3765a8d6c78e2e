"""Index a table in memory once for a batch, instead of once for each row."""

from collections.abc import Iterator

from loaderdoctor.benchmarking.speedups.change import Change
from loaderdoctor.benchmarking.speedups.pipeline import Pipeline
from loaderdoctor.frameworks.pytorch import loaders

_QUICK_SAMPLE_SECONDS = 1e-3
_WRAPPER = """\
import torch

class WholeBatches(torch.utils.data.Dataset):
    def __init__(self, dataset):
        self.dataset = dataset

    def __len__(self):
        return len(self.dataset)

    def __getitem__(self, index):
        return self.dataset[index]

    def __getitems__(self, indices):
        return self.dataset[{index}]"""


def propose(pipeline: Pipeline) -> Iterator[Change]:
    read = pipeline.original
    # One random draw for each sample would become one for the whole batch.
    is_table = not (read.draws or read.seen.calls or read.seen.opens_files or read.seen.decodes)
    is_quick = pipeline.timings.sample_seconds < _QUICK_SAMPLE_SECONDS
    if (
        is_table
        and is_quick
        and loaders.stacks_single_samples(pipeline.dataset, pipeline.collate_fn)
    ):
        for index in ("torch.tensor(indices)", "indices"):
            yield Change(
                "Fetch a whole batch at once, with __getitems__",
                _WRAPPER.format(index=index),
                statements="dataset = WholeBatches(dataset)",
                arguments={"collate_fn": "torch.utils.data.default_convert"},
            )
