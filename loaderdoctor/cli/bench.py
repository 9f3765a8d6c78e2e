"""measure throughput against the number of workers, and recommend settings"""

import argparse
from inspect import unwrap
from typing import Any

from loaderdoctor.cli.arguments import add_target_arguments, comma_separated, target_settings
from loaderdoctor.cli.output import add_output_arguments, run_and_deliver
from loaderdoctor.model.options import DEFAULT_BUDGET, DEVICES

_SETTINGS = (
    "workers",
    "step",
    "step_ms",
    "device",
    "budget",
    "gpus",
    "node_cores",
    "node_memory",
    "split_batch",
)


def worker_counts(text: str) -> list[int]:
    return [int(word) for word in comma_separated(text)]


def add_bench_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--workers", type=worker_counts, metavar="0,2,4", help="counts to time (default: adaptive)"
    )
    step = parser.add_mutually_exclusive_group()
    step.add_argument("--step-ms", type=float, metavar="MS", help="how long a training step takes")
    step.add_argument("--step", metavar="SPEC", help="your function, called with each batch")
    parser.add_argument("--device", choices=DEVICES, default="auto")
    parser.add_argument(
        "--budget",
        type=float,
        default=DEFAULT_BUDGET,
        metavar="SECONDS",
        help="time for measuring (default: %(default)g)",
    )
    forecast = parser.add_argument_group("forecast")
    forecast.add_argument("--gpus", type=int, metavar="N", help="add a forecast for 1 to N GPUs")
    forecast.add_argument(
        "--node-cores", type=float, metavar="N", help="the cores of the machine that you train on"
    )
    forecast.add_argument("--node-memory", metavar="SIZE", help="its memory, such as 256G")
    forecast.add_argument(
        "--split-batch",
        action="store_true",
        help="split one batch among the GPUs (default: each has its own)",
    )


def bench_settings(options: argparse.Namespace) -> dict[str, Any]:
    return {name: getattr(options, name) for name in _SETTINGS}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_target_arguments(parser)
    add_bench_arguments(parser)
    parser.add_argument("--start-method", metavar="M", help="default: the one your code would use")
    add_output_arguments(parser)


def run(options: argparse.Namespace) -> int:
    from loaderdoctor.api import bench

    settings = target_settings(options) | bench_settings(options)
    return run_and_deliver(
        lambda: unwrap(bench)(**settings, start_method=options.start_method), options
    )
