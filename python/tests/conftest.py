import os

import pytest

import gemmc


@pytest.fixture(autouse=True, scope="session")
def device():
    """The simulator also finds stray accesses, and the oldest architecture compiles soonest."""
    gemmc.set_device(os.environ.get("GEMMC_TEST_DEVICE", "sim:sm_75"))
