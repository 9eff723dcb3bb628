"""For the tests that need the llama extra."""

from importlib.metadata import distributions

import pytest

# By its metadata, since other tests import the package from its source folder.
INSTALLED = any(distributions(name="llama-cpp-python"))
NEEDS_LLAMA = [pytest.mark.slow, pytest.mark.skipif(not INSTALLED, reason="needs the llama extra")]
