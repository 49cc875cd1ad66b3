"""Driver: the `sparktf` command."""

from __future__ import annotations

import argparse
import os
import shlex
import sys
from collections.abc import Sequence

import sparktf
from sparktf.cli import _demo, _pack


def _setting(text: str) -> str:
    if "=" not in text:
        raise argparse.ArgumentTypeError(f"{text!r} is not KEY=VALUE")
    return text


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="sparktf", description=sparktf.__doc__)
    parser.add_argument("--version", action="version", version=sparktf.__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    demo = commands.add_parser("demo", help="convert, train on two workers and score")
    doctor = commands.add_parser("doctor", help="check a cluster; exits with 1 on a failure")
    for command in (demo, doctor):
        command.add_argument("--master", help="as for spark-submit; or sc://host for Spark Connect")
        command.add_argument(
            "--conf",
            action="append",
            default=[],
            type=_setting,
            metavar="KEY=VALUE",
            help="a Spark setting",
        )
    doctor.add_argument("--num-slots", type=int, help="the slots that you mean to ask for")
    doctor.add_argument("--timeout", type=float, default=60, help="seconds to wait for executors")
    doctor.add_argument("--train", action="store_true", help="compare training with one process")
    pack = commands.add_parser("pack", help="archive this virtual environment for the executors")
    pack.add_argument("-o", "--output", default="environment.tar.gz", help="default: %(default)s")
    return parser


def _configure(master: str | None, settings: Sequence[str]) -> None:
    """Leave starting Spark to the command, which first checks for Java."""
    if master and master.startswith("sc://"):
        os.environ["SPARK_REMOTE"] = master
        return
    words = ["--master", master] if master else []
    for setting in ("spark.log.level=ERROR", "spark.ui.showConsoleProgress=false", *settings):
        words += ["--conf", setting]
    others = os.environ.get("PYSPARK_SUBMIT_ARGS", "pyspark-shell")
    os.environ["PYSPARK_SUBMIT_ARGS"] = f"{shlex.join(words)} {others}"


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    try:
        if options.command == "pack":
            print(_pack.instructions(_pack.pack(options.output)))
            return 0
        _configure(options.master, options.conf)
        if options.command == "doctor":
            limits = {"num_slots": options.num_slots, "timeout": options.timeout}
            return int(not sparktf.doctor(**limits, train=options.train))
        os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
        print(f"Accuracy, computed in Spark: {_demo.run():.3f}")
        return 0
    except sparktf.SparkTFError as error:
        print(f"{type(error).__name__}: {error}", file=sys.stderr)
        return 1
