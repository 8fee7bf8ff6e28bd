"""Time jaxkde and its peers, check every answer, and print a Markdown table.

Exits with status 1 if an answer of jaxkde's is wrong. A missed target is only reported.
"""

import argparse
import secrets
import sys

from benchmarks import report, samples
from benchmarks.harness import RunConfig
from benchmarks.jobs import JOBS


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description=__doc__,
        epilog="jobs:\n  " + "\n  ".join(JOBS),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument(
        "jobs", nargs="*", metavar="job", help="a job's name, or the start of several; default: all"
    )
    parser.add_argument(
        "--samples",
        default=",".join(samples.KINDS),
        type=lambda text: text.split(","),
        help="comma-separated kinds of sample, where a job has them; default: %(default)s",
    )
    parser.add_argument("--seed", type=int, default=secrets.randbelow(10**6), help="default: fresh")
    parser.add_argument("--no-peers", action="store_true", help="time jaxkde alone")
    arguments = parser.parse_args()

    for prefix in arguments.jobs:
        if not any(name.startswith(prefix) for name in JOBS):
            parser.error(f"unknown job {prefix!r}; choose from {', '.join(JOBS)}")
    for kind in arguments.samples:
        if kind not in samples.KINDS:
            parser.error(f"unknown sample {kind!r}; choose from {', '.join(samples.KINDS)}")
    return arguments


def main() -> int:
    arguments = parse_arguments()
    prefixes = tuple(arguments.jobs) or ("",)
    missing = [kind for kind in arguments.samples if not samples.is_available(kind)]
    kinds = [kind for kind in arguments.samples if kind not in missing]

    print(report.format_header(arguments.seed, missing), flush=True)
    is_correct = True
    for name, job in JOBS.items():
        if not name.startswith(prefixes):
            continue
        selected = [kind for kind in kinds if kind in job.kinds]
        for kind in selected if job.runs_per_kind else ["mixture"]:
            for row in job.run(RunConfig(kind, arguments.seed, with_peers=not arguments.no_peers)):
                print(report.format_row(name, kind, row), flush=True)
                is_correct &= row.result.is_correct
    print(report.FOOTER)
    return 0 if is_correct else 1


if __name__ == "__main__":
    sys.exit(main())
