import optax
import pytest

from dct_flax.config import load_config
from dct_flax.hyperparameters import Hyperparameters
from dct_flax.training.schedule import Schedule


@pytest.mark.parametrize(("name", "epochs_per_decay"), [("resnet50", 30), ("alexnet", 20)])
@pytest.mark.parametrize("steps_per_epoch", [1, 3, 49, 10_009])
def test_the_rate_falls_where_the_papers_say(name, epochs_per_decay, steps_per_epoch):
    config = Hyperparameters.of(load_config(name, {"min_steps": 0}))
    steps = config.total_steps(steps_per_epoch * config.batch_size)
    assert steps == config.num_epochs * steps_per_epoch
    schedule = Schedule(Hyperparameters(learning_rate=1, decay_every=config.decay_every), steps)
    for decay in (1, 2, 3):
        first = decay * epochs_per_decay * steps_per_epoch
        assert schedule.rate(first - 1) == pytest.approx(0.1 ** (decay - 1))
        assert schedule.rate(first) == pytest.approx(0.1**decay)
        assert schedule.steps_since_decay(first) == 1


def test_a_short_run_has_the_same_decays():
    schedule = Schedule(Hyperparameters(learning_rate=1), 10)
    expected = [1] * 3 + [0.1] * 2 + [0.01] * 3 + [0.001] * 6
    assert [schedule.rate(step) for step in range(14)] == pytest.approx(expected)
    counts = [schedule.steps_since_decay(step) for step in range(12)]
    assert counts == [1, 2, 3, 1, 2, 1, 2, 3, 1, 2, 3, 4]


def test_epochs_round_up_to_whole_steps():
    assert Hyperparameters(num_epochs=1, min_steps=0).total_steps(129) == 2
    assert Hyperparameters(num_epochs=1, num_steps=7).total_steps(129) == 7


def test_warm_up_and_cosine_match_optax():
    schedule = Schedule(Hyperparameters(schedule="cosine", warmup=0.1, learning_rate=0.4), 50)
    falling = optax.cosine_decay_schedule(0.4, 45, alpha=0.001)
    expected = [0.08, 0.16, 0.24, 0.32, 0.4, *(float(falling(n)) for n in [*range(45), 44, 44])]
    assert [schedule.rate(step) for step in range(52)] == pytest.approx(expected, rel=1e-4)
    assert schedule.steps_since_decay(30) == 31


def test_warm_up_leaves_the_decays_where_they_were():
    schedule = Schedule(Hyperparameters(learning_rate=1, decay_every=0.5, warmup=0.25), 8)
    assert [schedule.rate(step) for step in range(8)] == pytest.approx([0.5, 1, 1, 1] + [0.1] * 4)


@pytest.mark.parametrize("warmup", [0, 0.05, 0.99])
def test_a_run_of_one_step_takes_it_at_the_full_rate(warmup):
    hparams = Hyperparameters(learning_rate=0.3, schedule="cosine", warmup=warmup)
    assert Schedule(hparams, 1).rate(0) == pytest.approx(0.3)


def test_a_tiny_data_set_gets_enough_steps_unless_a_length_is_asked_for():
    def steps(name, **overrides):
        return Hyperparameters.of(load_config(name, overrides)).total_steps(24)

    assert (steps(None), steps("fine_tune"), steps("alexnet")) == (200, 80, 200)
    assert (steps(None, num_epochs=120), steps("fine_tune", num_steps=5)) == (23, 5)


def test_a_doubled_run_spends_as_long_at_each_rate_as_a_fresh_one():
    extended = Schedule(Hyperparameters(), 40, [(40, 80)])
    fresh = Schedule(Hyperparameters(), 80)
    assert sorted(map(extended.rate, range(80))) == sorted(map(fresh.rate, range(80)))
    assert [extended.steps_since_decay(step) for step in (39, 40, 49, 50)] == [10, 1, 10, 1]


def test_a_short_extension_is_gentle_and_keeps_its_statistics():
    schedule = Schedule(Hyperparameters(learning_rate=1), 40, [(40, 44)])
    assert [*map(schedule.rate, range(40, 44))] == pytest.approx([0.1, 0.01, 0.001, 0.0001])
    assert schedule.steps_since_decay(43) == 14
