"""check, then bench under a start method that works"""

import argparse
from inspect import unwrap

from loaderdoctor.cli.arguments import add_target_arguments, target_settings
from loaderdoctor.cli.bench import add_bench_arguments, bench_settings
from loaderdoctor.cli.check import add_check_arguments, check_settings
from loaderdoctor.cli.output import add_output_arguments, run_and_deliver


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_target_arguments(parser)
    add_check_arguments(parser)
    add_bench_arguments(parser)
    add_output_arguments(parser)


def run(options: argparse.Namespace) -> int:
    from loaderdoctor.api import diagnose

    settings = target_settings(options) | check_settings(options) | bench_settings(options)
    return run_and_deliver(lambda: unwrap(diagnose)(**settings), options)
