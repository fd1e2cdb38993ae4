import equinox as eqx
import jax
import numpy as np
import pytest

import substrax_eqx as sx
from substrax_eqx.examples.finetune import FineTune, data, padded, paragraphs
from substrax_eqx.optim import Where
from substrax_eqx.testing import assert_frozen


def test_padding_keeps_every_token_that_fits():
    short, long = padded([[5, 0], [1, 2, 3, 4, 5], [7], [6, 6, 6]], lengths=(4, 2), size=3)
    assert short["ids"].tolist() == [[5, 0], [7, 0], [0, 0]]
    assert short["is_real"].tolist() == [[True, True], [True, False], [False, False]]
    assert long["ids"][long["is_real"]].tolist() == [1, 2, 3, 4, 6, 6, 6]


def test_no_paragraph_comes_twice(tmp_path):
    (tmp_path / "text").write_text("a b c d\ne f g h\n \ntoo short\n\na b c d e f g h")
    assert paragraphs(tmp_path / "text") == ["a b c d e f g h"]


@pytest.mark.slow
def test_logits_and_padded_loss_match_transformers():
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    experiment = FineTune()
    reference = transformers.GPT2LMHeadModel.from_pretrained(experiment.pretrained).eval()
    model = experiment.build_model(jax.random.key(0))
    batch = data(experiment)[1][0]
    assert not batch["is_real"].all()
    ids = torch.tensor(batch["ids"]).long()
    with torch.no_grad():
        expected = reference(ids, labels=ids.masked_fill(~torch.tensor(batch["is_real"]), -100))
    logits = eqx.filter_jit(eqx.filter_vmap(model))(batch["ids"])
    np.testing.assert_allclose(logits, expected.logits.numpy(), atol=1e-3)
    loss = eqx.filter_jit(experiment.loss)(model, batch)
    np.testing.assert_allclose(loss.value, expected.loss.item(), rtol=1e-5)
    assert loss.weight == batch["is_real"].sum() - len(ids)


@pytest.mark.slow
def test_held_out_loss_falls_and_the_embeddings_stay():
    pytest.importorskip("tokenizers")
    experiment = FineTune(max_steps=6, lengths=(24, 40))
    train, val = data(experiment)
    start = sx.setup(experiment, train)
    run = start.train()
    assert run.evaluate(val)["loss"] < start.evaluate(val)["loss"] - 0.1
    assert_frozen(start, run, Where(lambda m: (m.tokens, m.positions)))
    moved = [
        np.abs(after.up.weight - before.up.weight).mean()
        for before, after in zip(start.model.blocks, run.model.blocks, strict=True)
    ]
    assert 0.2 < np.mean(moved[:-1]) / moved[-1] < 0.4
