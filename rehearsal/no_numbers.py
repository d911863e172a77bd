"""A pytest plugin for the GPU tests on the null driver: they must run without an error, but may find wrong numbers."""

import pytest


def pytest_collection_modifyitems(items):
    for item in items:
        item.add_marker(pytest.mark.xfail(reason="the null driver computes nothing", raises=AssertionError))
