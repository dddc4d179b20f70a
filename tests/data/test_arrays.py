import numpy as np
import pytest
import torch
from torch.testing import assert_close

from bayesnas.data.load import load_dataset
from bayesnas.data.loader import Loader, Standardise
from bayesnas.data.settings import Data
from bayesnas.data.stream import Stream
from tests.data.files import arrays, table


def load(file, **settings):
    return load_dataset(Data("arrays", str(file), validation=0, **settings))


@pytest.mark.parametrize("memory", [1, 0], ids=["held", "streamed"])
@pytest.mark.parametrize(
    ("shape", "store", "dtype", "layout"),
    [
        ((3, 6, 8), lambda x: x, "uint8", None),
        ((3, 6, 8), lambda x: x.transpose(0, 2, 3, 1), "float16", None),
        ((1, 8, 8), lambda x: np.asfortranarray(x[:, 0]), "int64", None),
        ((1, 6, 8), lambda x: x[:, 0], ">f8", "NHW"),
        ((1, 30), lambda x: x[:, 0], "int16", "NL"),
        ((2, 30), lambda x: x.transpose(0, 2, 1), "float32", None),
        ((12, 30), lambda x: x, "float32", "NCL"),
    ],
)
def test_every_layout_gives_the_same_samples(shape, store, dtype, layout, memory, tmp_path):
    x = np.random.default_rng(0).integers(0, 200, (10, *shape))
    stored, y = store(x).astype(dtype), np.arange(10) % 2
    file = arrays(tmp_path / "a.npz", x_train=stored, y_train=y, X_test=stored, y_test=y)
    dataset = load(file, layout=layout, memory=memory)
    assert dataset.shape == shape and isinstance(dataset.test.inputs, Stream) == (memory == 0)
    axes = (0, *range(2, x.ndim))
    wanted = (x - x.mean(axes, keepdims=True)) / x.std(axes, keepdims=True)
    batches = [inputs for inputs, _ in Loader(dataset, dataset.test, 4)]
    assert_close(torch.cat(batches), torch.tensor(wanted).float())


@pytest.mark.parametrize(
    ("labels", "classes"),
    [
        ([10, -1, 2], ["-1", "2", "10"]),
        ([3.0, 1.0, 2.0], ["1", "2", "3"]),
        ([[7], [5], [6]], ["5", "6", "7"]),
        ([[0, 0, 1], [1, 0, 0], [0, 1, 0]], ["0", "1", "2"]),
        (["thé", "ale", "cafe\u0301"], ["ale", "café", "thé"]),
        ([b"c", b"a", b"b"], ["a", "b", "c"]),
    ],
)
def test_labels_of_any_kind_become_named_classes(labels, classes, tmp_path):
    x, y = np.arange(24.0).reshape(3, 8), np.array(labels)
    dataset = load(arrays(tmp_path / "a.npz", x_train=x, y_train=y, x_test=x[::2], y_test=y[::2]))
    assert dataset.classes == classes and dataset.test.targets.tolist() == [2, 1]


def test_streamed_images_shrink_as_those_in_memory_do(tmp_path):
    file = arrays(tmp_path / "a.npz", (20, 16, 12, 3))
    held, streamed = (load(file, size=8, memory=memory).test.inputs for memory in (1, 0))
    assert held.shape == (2, 8, 6, 3) and torch.equal(streamed.load(), held)


def test_each_column_of_a_table_is_standardised_by_itself(tmp_path):
    dataset = load(table(tmp_path / "a.npz"), test=0)
    ((inputs, _),) = Loader(dataset, dataset.train, 200)
    assert_close(inputs.mean(0), torch.zeros(1, 6))
    assert_close(inputs.std(0, correction=0), torch.ones(1, 6))
    assert_close(Standardise(dataset)(dataset.train.inputs.movedim(-1, 1)), inputs)


def test_dev_and_eval_arrays_are_splits(tmp_path):
    x, y = np.zeros((3, 8, 8), np.uint8), np.array([0, 1, 0])
    dataset = load(arrays(tmp_path / "a.npz", x_dev=x, y_dev=y, x_eval=x[:2], y_eval=y[:2]))
    assert (len(dataset.validation.targets), len(dataset.test.targets)) == (3, 2)


@pytest.mark.parametrize(
    "labels",
    [np.arange(90) % 30 * 7, np.arange(90).clip(max=59) % 50, np.arange(90).astype(str)],
    ids=["sparse numbers", "a long tail", "strings"],
)
def test_many_classes_are_not_taken_for_quantities(labels, tmp_path):
    labels = np.concatenate([labels, labels[:30]])
    dataset = load(arrays(tmp_path / "a.npz", (120, 8, 8), y_train=labels))
    assert len(dataset.classes) == len(set(labels))


def test_compressed_arrays_load_whole(tmp_path):
    plain = arrays(tmp_path / "a.npz")
    np.savez_compressed(tmp_path / "b.npz", **np.load(plain))
    assert torch.equal(load(tmp_path / "b.npz", memory=0).train.inputs, load(plain).train.inputs)
