"""Which build of torch fits a driver and its cards.

`make` runs this file before anything is installed, so it uses only the standard library. It prints the build to
install, or nothing if it cannot tell.
"""

import subprocess
from collections.abc import Collection, Sequence
from typing import NamedTuple

Capability = tuple[int, int]


class Build(NamedTuple):
    name: str
    min_driver: int
    architectures: tuple[str, ...]


_RECENT = ("sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120")
# The default comes first. No build covers both Pascal or Volta and Blackwell.
BUILDS = (
    Build("cu130", 580, _RECENT),
    Build("cu126", 525, ("sm_50", "sm_60", "sm_70", "sm_75", "sm_80", "sm_86", "sm_90")),
    Build("cu129", 525, _RECENT),
)
MIN_DRIVER = {"11": 450, "12": 525, "13": 580}  # by CUDA's major version


def runs_on(architectures: Collection[str], card: Capability) -> bool:
    for architecture in architectures:
        kind, _, number = architecture.partition("_")
        if not number.rstrip("af").isdigit():
            continue
        built = divmod(int(number.rstrip("af")), 10)
        # PTX compiles for any later card, a binary runs within its major version, and "a" means that very chip.
        carries_over = not number.endswith("a") and (kind == "compute" or built[0] == card[0])
        if built == card or (built < card and carries_over):
            return True
    return False


def fitting(driver: str | None, cards: Sequence[Capability]) -> Build | None:
    major = int(driver.partition(".")[0]) if driver and driver[0].isdigit() else BUILDS[0].min_driver
    fits = (build for build in BUILDS if major >= build.min_driver)
    return next((build for build in fits if all(runs_on(build.architectures, card) for card in cards)), None)


def main() -> None:
    query = ["nvidia-smi", "--query-gpu=driver_version,compute_cap", "--format=csv,noheader"]
    try:
        rows = [line.split(", ") for line in subprocess.check_output(query, text=True, timeout=30).splitlines()]
        cards = [divmod(int(capability.replace(".", "")), 10) for _, capability in rows]
    except (OSError, ValueError, subprocess.SubprocessError):
        return  # no GPU, or a broken one, which preflight will explain
    build = cards and (fitting(rows[0][0], cards) or fitting(rows[0][0], [max(cards)]))
    if build:
        print("default" if build == BUILDS[0] else build.name)


if __name__ == "__main__":
    main()
