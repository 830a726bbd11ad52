import pytest

import dct_flax


@pytest.fixture(scope="session")
def model(finished):
    return dct_flax.load(finished["workdir"])
