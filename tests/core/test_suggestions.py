import pytest

from substrax_eqx._core.errors import did_you_mean
from substrax_eqx._experiment.settings import SETTINGS

SERIES = ["loss", "val/loss", "val/accuracy", "learning_rate"]


@pytest.mark.parametrize(
    ("name", "known", "meant"),
    [
        ("max_epoch", SETTINGS, "max_epochs"),
        ("epoch", SETTINGS, "max_epochs"),
        ("eval_every", SETTINGS, "val_every"),
        ("sede", SETTINGS, "seed"),
        ("rundir", SETTINGS, "run_dir"),
        ("val_loader", SETTINGS, "val"),
        ("val/acc", SERIES, "val/accuracy"),
        ("val_loss", SERIES, "val/loss"),
        ("Accuracy", SERIES, "val/accuracy"),
    ],
)
def test_a_near_miss_is_named(name, known, meant):
    assert did_you_mean(name, known) == f" Did you mean {meant!r}?"


@pytest.mark.parametrize(
    ("name", "known"),
    [
        *((name, SETTINGS) for name in ("save_every", "warmup_steps", "max_norm", "speedup", "")),
        ("val/f1", SERIES),
        ("loss/kl", ["loss/l2"]),
        ("weight", ["width"]),
        ("anything", []),
    ],
)
def test_nothing_is_suggested_when_nothing_is_close(name, known):
    assert did_you_mean(name, known) == ""
