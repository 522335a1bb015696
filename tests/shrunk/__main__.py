"""Shrinks each config in a folder to a tiny random checkpoint, serves it, and compares it with transformers.

The folder holds files NAME.json, perhaps with NAME.hf_quant_config.json beside them, or folders with a config.json.
The exit code is 1 if a model is wrong, crashes or could not be checked. A refusal is no failure.
"""

import argparse
import sys
import tempfile
from collections import Counter
from pathlib import Path

from tests.shrunk import sources
from tests.shrunk.check import Options, Outcome, check_apart

_LONGEST_REASON = 400


def _setting(text):
    name, separator, value = text.partition("=")
    if not separator:
        raise argparse.ArgumentTypeError(f"{text!r} is not KEY=VALUE")
    return name, value


def _parser():
    parser = argparse.ArgumentParser("python -m tests.shrunk", description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", metavar="NAME", help="only configs with one of these in their name")
    parser.add_argument("--ranks", type=int, default=1, help="serve native families on this many ranks")
    parser.add_argument("--server", action="store_true", help="serve through `launcher run`, not in this process")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="keep the checkpoints in this folder")
    parser.add_argument("--set", type=_setting, action="append", default=[], metavar="KEY=VALUE", help="a setting")
    parser.add_argument("--verbose", action="store_true", help="print tracebacks and whole reasons")
    return parser


def _chosen(parser, arguments):
    if not arguments.folder.is_dir():
        parser.error(f"{arguments.folder} is not a folder")
    found = sources.find(arguments.folder)
    if not found:
        parser.error(f"{arguments.folder} holds no configs")
    for name in arguments.names:
        if not any(name in source.name for source in found):
            parser.error(f"no config in {arguments.folder} has {name!r} in its name")
    chosen = [source for source in found if any(name in source.name for name in arguments.names or [""])]
    for source in chosen:
        if arguments.keep and (arguments.keep / source.name).resolve() == source.config_file.parent.resolve():
            parser.error(f"--keep would overwrite {source.config_file}")
    return chosen


def main(words=None):
    parser = _parser()
    arguments = parser.parse_args(words)
    if arguments.ranks < 1:
        parser.error("--ranks must be at least 1")
    chosen = _chosen(parser, arguments)
    options = Options(dict(arguments.set), arguments.ranks, arguments.server)
    line = f"{{:{max(len(source.name) for source in chosen)}}}  {{:17}} {{:37}} {{:8}} {{}}"
    print(line.format("config", "model_type", "quantisation", "error", "route"))

    outcomes = Counter()
    for source in chosen:
        with tempfile.TemporaryDirectory() as scratch:
            row = check_apart(source, (arguments.keep or Path(scratch)).resolve() / source.name, options)
        outcomes[row.outcome] += 1
        error = "" if row.error is None else f"{row.error:.1e}"
        reason = row.reason if arguments.verbose else row.reason[:_LONGEST_REASON]
        route = f"{row.outcome}: {reason}" if reason else row.outcome
        print(line.format(row.name, row.model_type, row.quantisation, error, route), flush=True)
        if arguments.verbose:
            print(row.trace, end="", flush=True)

    counts = ", ".join(f"{outcomes[outcome]} {outcome}" for outcome in Outcome if outcomes[outcome])
    print(f"\n{len(chosen)} configs: {counts}")
    print("The error is the largest difference in a log-probability, over the standard deviation of the logits.")
    print("For an embedder or a reranker, it is the largest difference in a vector, over the largest number or 1.")
    return int(any(outcome.is_failure for outcome in outcomes))


if __name__ == "__main__":
    sys.exit(main())
