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
MIN_DRIVER = {"11": 450, "12": 525, "13": 580}  # The keys are CUDA's major versions.


def runs_on(architectures: Collection[str], card: Capability) -> bool:
    """`architectures` are as torch lists them, such as sm_86, sm_90a or compute_120."""
    return any(_covers(architecture, card) for architecture in architectures)


def _covers(architecture: str, card: Capability) -> bool:
    kind, _, version = architecture.partition("_")
    digits = version.rstrip("af")
    if not digits.isdigit():
        return False
    built_for = _capability(digits)
    if version.endswith("a"):  # It is built for that very chip.
        return built_for == card
    if kind == "compute":  # PTX compiles for any later card.
        return built_for <= card
    return built_for <= card and built_for[0] == card[0]  # A binary runs within its major version.


def _capability(digits: str) -> Capability:
    """The last digit is the minor version."""
    return divmod(int(digits), 10)


def fitting(driver: str | None, cards: Sequence[Capability]) -> Build | None:
    """The first build that runs on all these cards. A driver of unknown version counts as a recent one."""
    driver_major = BUILDS[0].min_driver
    if driver and driver[0].isdigit():
        driver_major = int(driver.partition(".")[0])
    for build in BUILDS:
        if driver_major >= build.min_driver and all(runs_on(build.architectures, card) for card in cards):
            return build
    return None


def main() -> None:
    query = ["nvidia-smi", "--query-gpu=driver_version,compute_cap", "--format=csv,noheader"]
    try:
        output = subprocess.check_output(query, text=True, timeout=30)
        rows = [line.split(", ") for line in output.splitlines()]
        cards = [_capability(capability.replace(".", "")) for _, capability in rows]
    except (OSError, ValueError, subprocess.SubprocessError):
        return  # There is no GPU, or a broken one, which preflight will explain.
    if not cards:
        return
    driver = rows[0][0]
    newest = max(cards)
    build = fitting(driver, cards) or fitting(driver, [newest])
    if build:
        print("default" if build == BUILDS[0] else build.name)


if __name__ == "__main__":
    main()
