import pytest

from bayesnas.train.settings import TrainSettings


@pytest.mark.parametrize(
    ("given", "whitens"),
    [
        ({}, False),
        ({"epochs": 600}, False),
        ({"epochs": 5}, True),
        ({"epochs": 5, "whiten": False}, False),
        ({"whiten": True}, True),
    ],
)
def test_only_a_shortened_recipe_leaves_the_published_optimiser(given, whitens):
    assert TrainSettings(**given).following({}, "cifar10").whiten is whitens
