import pytest

from broadloom.errors import BroadloomError
from broadloom.generation.sampling import Sampling


@pytest.mark.parametrize(
    "setting",
    [{"temperature": -1}, {"temperature": float("nan")}, {"top_k": 0}, {"top_p": 0}, {"stop": [""]}, {"seed": -1}],
)
def test_a_bad_setting_is_named(setting):
    with pytest.raises(BroadloomError, match=f"{next(iter(setting))} must be"):
        Sampling(**setting)
