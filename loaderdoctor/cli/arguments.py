"""Arguments that several commands share."""

import argparse
from typing import Any

from loaderdoctor.model.options import DEFAULT_PATIENCE


def comma_separated(text: str) -> list[str]:
    """An entry with a path is taken whole, as a path may hold commas."""
    return [text] if ":" in text else [word.strip() for word in text.split(",") if word.strip()]


def add_target_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "target",
        metavar="TARGET",
        help="a dataset, DataLoader or transform, or a class or function that makes one: "
        'mydataset:Cls, src/data.py:make_loader, \'mydataset:Cls("data/", split="val")\'',
    )
    parser.add_argument("--batch-size", type=int, metavar="N", help="default: the loader's, or 4")
    parser.add_argument("--collate-fn", metavar="SPEC", help="a collate_fn, named like a target")
    parser.add_argument(
        "--patience",
        type=float,
        metavar="SECONDS",
        help=f"how long without progress counts as a hang (default: {DEFAULT_PATIENCE:g})",
    )


def target_settings(options: argparse.Namespace) -> dict[str, Any]:
    return {
        name: getattr(options, name) for name in ("target", "batch_size", "collate_fn", "patience")
    }
