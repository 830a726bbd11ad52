import pytest

from dct_flax.runtime.cluster import _last_words


@pytest.mark.parametrize(
    ("cause", "is_lost"),
    [
        ("NCCL operation ncclAllReduce failed: remote process exited or a network error", True),
        ("Gloo all-reduce failed: Connection closed by peer [127.0.0.1]:1", True),
        ("NCCL operation ncclCommInitRank failed: invalid usage.\nDuplicate GPU detected", False),
        ("NCCL operation ncclGroupEnd failed: unhandled cuda error", False),
    ],
)
def test_only_a_lost_host_gets_the_advice_to_resume(cause, is_lost):
    code, message = _last_words(RuntimeError(cause), "host 1 of 2")
    assert (code, "Lost contact" in message) == (1, is_lost)
    assert cause in message
