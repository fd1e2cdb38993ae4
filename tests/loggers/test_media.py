"""Images, text and step 0 on each real client, read back from the files that it wrote."""

import html
import io
import json

import jax.numpy as jnp
import numpy as np
import PIL.Image
import pytest

import substrax_eqx as sx
from tests.common import batches
from tests.loggers.test_clients import folder, wandb_records  # noqa: F401
from tests.store.helpers import plain, read_lines

PIXELS = np.arange(2 * 5 * 3, dtype=np.uint8).reshape(2, 5, 3)
MARKUP = "<b>*é*</b> `x`\n\n```\n# [a](b)\u2028<script>1</script>"


def train(logger):
    def look(run):
        return {"look/picture": sx.Image(PIXELS), "report": sx.Text(MARKUP), "score": 0.5}

    settings = {"val": batches(1), "val_at_start": True}
    return plain(loggers=[logger], callbacks=[sx.every(5, look)], **settings).train()


def decoded(png):
    return np.asarray(PIL.Image.open(io.BytesIO(png)))


@pytest.mark.parametrize(
    ("array", "pixels"),
    [
        (PIXELS, PIXELS),
        (jnp.asarray(PIXELS.transpose(2, 0, 1) / 255), PIXELS),
        (np.array([[-1, np.nan, 0.5, np.inf]]), [[[0], [0], [128], [255]]]),
        ([[True, False]], [[[255], [0]]]),
        (np.array([[-1, 300]]), [[[0], [255]]]),
        (jnp.ones((1, 1), jnp.bfloat16), [[[255]]]),
    ],
)
def test_an_image_becomes_bytes(array, pixels):
    np.testing.assert_array_equal(sx.Image(array).pixels, np.uint8(pixels), strict=True)


@pytest.mark.parametrize(
    "array", [np.ones(3), np.ones((8, 5, 5)), np.ones((2, 5, 5, 3)), np.ones((0, 2)), "a.png"]
)
def test_what_is_no_image(array):
    with pytest.raises(sx.SetupError, match=r"sx\.Image takes"):
        sx.Image(array)


def test_text_is_a_string_that_a_file_can_hold():
    assert sx.Text("a\ud800").string.encode() == rb"a\ud800"
    with pytest.raises(sx.SetupError, match="takes a str"):
        sx.Text(b"a")


def test_json_lines(tmp_path):
    train(sx.loggers.JSONLines(tmp_path / "log.jsonl"))
    first, middle, last = read_lines(tmp_path / "log.jsonl")
    assert list(first) == ["step", "val/loss"] and "report" not in last
    assert middle == {"step": 5, "score": 0.5, "report": MARKUP}


@pytest.mark.filterwarnings("ignore:html5lib's sanitizer:DeprecationWarning")
def test_tensorboard(tmp_path):
    from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
    from tensorboard.plugin_util import markdown_to_safe_html

    train(sx.loggers.TensorBoard(tmp_path))
    events = EventAccumulator(str(tmp_path), size_guidance={"tensors": 0}).Reload()
    assert [event.step for event in events.Tensors("val/loss")] == [0, 8]
    (picture,) = events.Tensors("look/picture")
    assert picture.step == 5
    np.testing.assert_array_equal(decoded(picture.tensor_proto.string_val[2]), PIXELS)
    (text,) = events.Tensors("report")
    assert events.SummaryMetadata("report").plugin_data.plugin_name == "text"
    shown = markdown_to_safe_html(text.tensor_proto.string_val[0])
    inside = shown.removeprefix("<pre><code>").removesuffix("\n</code></pre>")
    assert "<" not in inside and html.unescape(inside) == MARKUP


def test_wandb(folder):  # noqa: F811
    wandb = pytest.importorskip("wandb")
    settings = {"console": "off", "x_disable_stats": True, "x_disable_meta": True}
    try:
        train(sx.loggers.WandB(mode="offline", dir=folder, settings=settings))
    finally:
        wandb.teardown()
    (path,) = folder.glob("wandb/offline-run-*/*.wandb")
    rows = [
        {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}
        for record in wandb_records(path)
        if (items := record.history.item)
    ]
    assert [row["_step"] for row in rows] == [0, 5, 8] and rows[1]["score"] == 0.5
    files = path.parent / "files"
    picture = (files / rows[1]["look/picture.path"]).read_bytes()
    np.testing.assert_array_equal(decoded(picture), PIXELS)
    page = (files / rows[1]["report.path"]).read_text("utf-8")
    assert page.endswith(f"<pre>{html.escape(MARKUP)}</pre>")


def test_mlflow(folder, monkeypatch):  # noqa: F811
    mlflow = pytest.importorskip("mlflow")
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    logger = sx.loggers.MLflow(tracking_uri=str(folder / "mlruns"))
    train(logger)
    history = mlflow.MlflowClient(str(folder / "mlruns")).get_metric_history
    assert [metric.step for metric in history(logger.run_id, "val.loss")] == [0, 8]
    (media,) = folder.glob("mlruns/*/*/artifacts/media")
    picture = (media / "look.picture/00000005.png").read_bytes()
    np.testing.assert_array_equal(decoded(picture), PIXELS)
    assert (media / "report/00000005.txt").read_text("utf-8") == MARKUP
