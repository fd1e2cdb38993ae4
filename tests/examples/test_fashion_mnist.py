import gzip
import struct

import numpy as np
import pytest

import substrax_eqx as sx
from substrax_eqx.examples.fashion_mnist import FashionMNIST, data, read_idx


def idx(array):
    return struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape) + array.tobytes()


def test_reads_packed_and_plain_files(tmp_path):
    array = np.random.default_rng(0).integers(0, 256, (300, 2, 3), np.uint8)
    (tmp_path / "plain-ubyte").write_bytes(idx(array))
    (tmp_path / "packed-ubyte.gz").write_bytes(gzip.compress(idx(array)))
    for name in ("plain-ubyte", "packed-ubyte"):
        np.testing.assert_array_equal(read_idx(tmp_path / name), array, strict=True)


def test_refuses_another_kind_of_file(tmp_path):
    (tmp_path / "page").write_text("<html>Not found</html>")
    with pytest.raises(sx.SetupError, match="page is not an IDX file"):
        read_idx(tmp_path / "page")


def test_says_where_to_get_missing_files(tmp_path):
    message = r"train-images-idx3-ubyte\.gz is missing.*dataset-fashion-mnist.*github.*--folder"
    with pytest.raises(SystemExit, match=message):
        sx.cli(FashionMNIST, data, ["--folder", str(tmp_path)])


@pytest.mark.slow
def test_learns_which_row_is_bright(tmp_path):
    rng = np.random.default_rng(0)
    for part in ("train", "t10k"):
        labels = rng.integers(0, 7, 64, np.uint8)
        images = rng.integers(0, 50, (64, 28, 28), np.uint8)
        images[np.arange(64), 4 * labels] = 255
        (tmp_path / f"{part}-images-idx3-ubyte").write_bytes(idx(images))
        (tmp_path / f"{part}-labels-idx1-ubyte").write_bytes(idx(labels))
    flags = "--channels 2 --width 32 --batch-size 16 --max-epochs 15 --learning-rate 0.02"
    run = sx.cli(FashionMNIST, data, ["--folder", str(tmp_path), *flags.split()])
    assert run.history["val/accuracy"][-1] > 0.95
