import pytest

from bayesnas.compress.outlook import Outlook
from bayesnas.compress.pipeline import Compression
from bayesnas.compress.settings import CompressSettings
from bayesnas.engine.forecast import Forecast
from bayesnas.engine.hardware import Hardware
from bayesnas.engine.observer import Observer, Stretch
from bayesnas.engine.workload import Customs
from tests.compress.conftest import digits, trained  # noqa: F401


def test_even_steps_need_no_outlook():
    spent = [0.0]
    forecast = Forecast(lambda: sum(spent))
    for step in range(1, 5):
        assert forecast.seconds_left is None
        spent.append(50 if step == 1 else 2)
        forecast.after_step(step, 100)
    assert forecast.seconds_left == 96 * 2


def test_steps_and_cycles_get_cheaper_as_expected():
    spent = [0.0]
    forecast = Forecast(lambda: sum(spent))
    spent.append(8)
    forecast.after_cycle([Stretch(10, 4, True), Stretch(20, 2, True), Stretch(50, 1, False)])
    for step in range(1, 5):
        spent.append(1)
        forecast.after_step(step, 50)
    assert forecast.seconds_left == 6 * 1 + 8 + 10 * 0.5 + 4 + 30 * 0.25


def test_most_of_the_time_outside_the_timed_passes_does_not_shrink():
    spent = [0.0]
    forecast = Forecast(lambda: sum(spent))
    forecast.after_cycle([Stretch(10, 4, False, timed=True), Stretch(20, 1, False, timed=True)])
    for step in range(1, 5):
        spent.append(14)
        forecast.after_step(step, 20)
    assert forecast.seconds_left == pytest.approx(6 * 14 + 10 * 14 * (1 + 7) / (4 + 7))


@pytest.mark.parametrize("remembers", [False, True])
def test_a_compression_expects_the_times_of_its_first_and_last_networks(
    trained,  # noqa: F811
    digits,  # noqa: F811
    monkeypatch,
    remembers,
):
    class Watching(Observer):
        wants_scores = True

        def expect(self, stretches):
            expected.append(stretches)

    def made_up(self, function):
        function()
        return times.pop(0)

    expected, times = [], [8.0, 2.0, 1.0]
    monkeypatch.setattr(Outlook, "_seconds", made_up)
    settings = CompressSettings(2, cycles=3, finetune=0.6, curvature_samples=64, device="cpu")
    customs = Customs(validation=[digits[1]], split=remembers)
    Compression(trained, digits[0], settings, Hardware(settings), customs).run(Watching())
    costs = [next(x.cost for x in expected[0] if x.end > step) for step in (0, 8, 16, 20, 39)]
    assert costs == [9, 5, 3, 3 - remembers, 3 - remembers]
    assert [x.end for x in expected[0] if x.measures] == [8, 16]
