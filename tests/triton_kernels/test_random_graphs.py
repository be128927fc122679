import pytest

from tests.random_graphs import Graph


@pytest.mark.parametrize("seed", range(36))
def test_random_graphs_match_float64(seed, device):
    assert Graph(seed, widths=(1, 2, 3), most_steps=6).misses(device) == []
