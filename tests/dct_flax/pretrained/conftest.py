import pytest

from dct_flax.pretrained.hub import DEFAULT_TEACHER, find_weights
from input_pipeline.errors import UserError


@pytest.fixture(scope="session")
def real_weights(shared_data):
    """The default teacher's file. Only a run that asks for real data may download it."""
    try:
        return find_weights(DEFAULT_TEACHER)
    except UserError as error:
        pytest.skip(str(error))
