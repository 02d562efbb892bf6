"""Keeps the usual run of the tests short."""

import pytest


def one_in(step, values):
    """Test params, with all but every `step`th left to `scripts/test --thorough`."""
    return [
        pytest.param(value, marks=[pytest.mark.thorough] if number % step else [])
        for number, value in enumerate(values)
    ]
