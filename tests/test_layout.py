"""The tree stays easy to enter. The import contracts in pyproject.toml say which package may use which."""

import os

import pytest

MOST_FILES = 16
BUILD_PRODUCTS = (".so", ".pyc")


@pytest.mark.parametrize("top", ["launcher", "shard", "kernels", "proto", "tests", "benchmarks", "docs", "deploy"])
def test_no_folder_is_crowded(pytestconfig, top):
    counts = {}
    for folder, _, names in os.walk(pytestconfig.rootpath / top):
        if "__pycache__" not in folder:
            counts[folder] = sum(not name.endswith(BUILD_PRODUCTS) for name in names)
    assert counts
    assert {folder: count for folder, count in counts.items() if count > MOST_FILES} == {}
