"""What the rules, the sweep and the reports need to know of each framework."""

import re
from dataclasses import dataclass, field
from typing import Literal

Name = Literal["torch", "paddle", "mindspore"]
TORCH: Name = "torch"
PADDLE: Name = "paddle"
MINDSPORE: Name = "mindspore"
NOT_APPLICABLE = "these rules cannot be applied to"
NOT_OFFERED = "its framework does not start workers that way"


@dataclass(frozen=True)
class Framework:
    title: str
    distribution: str
    loader_class: str = "DataLoader"
    workers_argument: str = "num_workers"
    without_workers: int = 0
    """The count at which the main process reads."""
    start_methods: tuple[str, ...] = ("fork", "spawn", "forkserver")
    """Those that a check runs, beside the one that the user's code asks for."""
    has_loader_settings: bool = True
    """Whether prefetch_factor, persistent_workers and worker_init_fn exist."""
    shortest_window: float = 0.0
    unchecked_rules: tuple[str, ...] = ()
    words: dict[str, str] = field(default_factory=dict)
    """Its own phrase for each of ours that is about torch."""

    def reworded(self, text: str) -> str:
        phrases = sorted(self.words, key=len, reverse=True)
        pattern = "|".join(map(re.escape, phrases))
        return re.sub(pattern, lambda found: self.words[found[0]], text) if phrases else text


_ONLY_IN_TORCH = (
    *("cuda-before-fork", "view-of-large-tensor", "too-many-fds", "shm-too-small"),
    *("rank-overlap", "rank-uneven", "epoch-not-set", "stale-workers", "resume-differs"),
)
_SPAWN = ' Or pass multiprocessing_context="spawn" to the DataLoader.'
_TENSORS = "Keep it as a tensor, with torch.from_numpy: workers share a tensor's memory. Or save"
FRAMEWORKS: dict[str, Framework] = {
    TORCH: Framework("PyTorch", "torch"),
    PADDLE: Framework(
        "Paddle",
        "paddlepaddle",
        start_methods=("fork",),
        unchecked_rules=_ONLY_IN_TORCH,
        words={
            "torch.utils.data": "paddle.io",
            "torch gives": "Paddle gives",
            "torch already": "Paddle already",
            "torch seeds": "Paddle seeds",
            "torch limits only its own threads": "Paddle does not limit them",
            ", as with torch.set_num_threads": "",
            # Every worker of an epoch is told the same seed.
            "info.seed - info.id": "info.seed",
            "info.seed": "(info.seed + info.id)",
            "get_worker_info().seed": "(get_worker_info().seed + get_worker_info().id)",
            "DataLoader worker exited unexpectedly": "DataLoader process exited",
            _SPAWN: "",
            _TENSORS: "Save",
        },
    ),
    MINDSPORE: Framework(
        "MindSpore",
        "mindspore",
        loader_class="GeneratorDataset",
        workers_argument="num_parallel_workers",
        without_workers=1,
        start_methods=("fork", "spawn"),
        has_loader_settings=False,
        shortest_window=5.0,  # It looks for results only every 0.1 s.
        unchecked_rules=(
            *_ONLY_IN_TORCH,
            "repeated-epoch",
            "batch-unpicklable",
            "batch-unloadable",
        ),
        words={
            "num_workers=0": "num_parallel_workers=1",
            "num_workers": "num_parallel_workers",
            "in a worker_init_fn or ": "",
            "reset it in a worker_init_fn, or ": "",
            "in a worker_init_fn": "on first use in each process",
            "pass a collate_fn that pads or keeps a list": "pad it in batch(per_batch_map=...)",
            ", or pass a collate_fn.": ".",
            "Make the collate_fn handle what the dataset returns": "Return arrays of one shape",
            " or from get_worker_info()": "",
            " or a smaller prefetch_factor": "",
            ", as with torch.set_num_threads": "",
            '"DataLoader worker exited unexpectedly"': "the job is terminated when a worker exits",
            _SPAWN: ' Or call mindspore.dataset.config.set_multiprocessing_start_method("spawn").',
            _TENSORS: "Save",
        },
    ),
}
