import jax
import numpy as np
import optax
import pytest

import substrax_eqx as sx
from tests.common import Regression, batches, mlp


class Configured(Regression):
    max_epochs: int = 3
    accum: sx.Host[int] = 2


@pytest.mark.parametrize(
    ("settings", "total"),
    [
        ({}, 8),
        ({"max_epochs": np.int64(3)}, 24),
        ({"max_steps": 20}, 20),
        ({"max_epochs": 2, "max_steps": 20}, 16),
        ({"max_epochs": 3, "max_steps": 20}, 20),
        ({"max_epochs": 3, "accum": 4}, 6),
        ({"max_steps": 5, "accum": 3}, 5),
    ],
)
def test_the_horizon(settings, total):
    assert sx.setup(Regression(), batches(), **settings).total_steps == total


def test_accum_must_divide_a_horizon_in_epochs():
    with pytest.raises(sx.SetupError, match=r"accum=3 .* 8 batches.*accum=2 or 4.* 6 or 9 batch"):
        sx.setup(Regression(), batches(), accum=3, max_epochs=3)


def test_a_field_gives_a_setting_and_the_keyword_wins(capsys):
    assert sx.setup(Configured(), batches()).total_steps == 12
    run = sx.setup(Configured(), batches(), max_epochs=1)
    assert (run.step, run.total_steps, run.stop_reason) == (0, 4, None)
    assert "keyword" in str(run) and "field" in str(run)
    assert capsys.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"max_epoch": 1}, "'max_epoch' is not a setting. Did you mean 'max_epochs'"),
        ({"epochs": 1}, "Did you mean 'max_epochs'"),
        ({"width": 1}, r"It is a field: write Regression\(width="),
        ({"lr": 1}, "OptimizerConfig"),
        ({"batch_size": 1}, "ArrayLoader"),
        ({"max_steps": 0}, "max_steps must be an integer > 0, not 0"),
        ({"max_steps": 1e3}, "max_steps must be an integer"),
        ({"max_steps": 2**31}, "more than a run can count"),
        ({"accum": True}, "accum must be"),
        ({"seed": -1}, "seed must be"),
        ({"seed": jax.random.key(0)}, "seed must be an integer"),
        ({"on_nonfinite": "ignore"}, "'raise' or 'skip'"),
        ({"callbacks": [print]}, r"sx.every\(n, fn\)"),
        ({"val_every": 2}, "val_every needs val="),
        ({"val": iter(batches())}, "val is a one-shot iterator"),
        ({"val": []}, "validation loader is empty"),
        ({"val": batches()[0]}, r"validation loader must yield batches.*\[batch\]"),
    ],
)
def test_a_bad_setting(settings, message):
    with pytest.raises(sx.SetupError, match=message):
        sx.setup(Regression(), batches(), **settings)


def test_what_looks_like_a_setting_is_never_ignored():
    class Unannotated(Regression):
        max_epochs = 5

    class Misspelt(Regression):
        max_epoch: int = 5

    class Marked(Regression):
        max_epochs: sx.GraphConst[int] = 5

    with pytest.raises(sx.SetupError, match=r"Unannotated\.max_epochs is not a field"):
        sx.setup(Unannotated(), batches())
    with pytest.raises(sx.SetupError, match=r"Misspelt\.max_epoch .*Did you mean 'max_epochs'"):
        sx.setup(Misspelt(), batches())
    with pytest.warns(UserWarning, match="max_epochs is marked GraphConst") as caught:
        sx.setup(Marked(), batches())
    assert caught[0].filename == __file__


def test_a_field_that_is_a_setting_by_accident():
    class Dropout(Regression):
        keep: float = 0.9

    with pytest.raises(sx.SetupError, match=r"(?s)keep must be an integer.*field Dropout\.keep"):
        sx.setup(Dropout(), batches())


def test_model_and_optimizer_replace_their_hooks():
    model = mlp(jax.random.key(5))
    run = sx.train(Regression(), batches(), model=model, optimizer=optax.set_to_zero())
    np.testing.assert_array_equal(run.model.layers[0].weight, model.layers[0].weight)


def test_the_default_optimizer_is_adam_at_1e_3():
    class Plain(Regression):
        optimizer = sx.Experiment.optimizer

    start = sx.setup(Plain(), batches())
    moved = start.train(1).model.layers[0].weight - start.model.layers[0].weight
    np.testing.assert_allclose(abs(moved), 1e-3, rtol=1e-3)


@pytest.mark.parametrize("arguments", [(0, print), (print, 5), (5, None)])
def test_every_checks_its_arguments(arguments):
    with pytest.raises(sx.SetupError, match="positive number of steps"):
        sx.every(*arguments)
