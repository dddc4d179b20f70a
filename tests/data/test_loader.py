import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close

from bayesnas.data.augment import cut_out, shift_and_flip
from bayesnas.data.load import load_dataset
from bayesnas.data.loader import Loader, TrainingLoader
from bayesnas.data.settings import Data


@pytest.fixture(scope="module")
def digits():
    return load_dataset(Data("digits", validation=0.1))


def rows(images):
    return {image.numpy().tobytes() for image in images}


def test_validation_comes_out_of_the_training_data(digits):
    whole = load_dataset(Data("digits", validation=0))
    train, validation = rows(digits.train.inputs), rows(digits.validation.inputs)
    assert train | validation == rows(whole.train.inputs)
    assert not train & validation and not (train | validation) & rows(digits.test.inputs)


def test_batches_are_standardised_by_the_training_data(digits):
    inputs = torch.cat([x for x, _ in Loader(digits, digits.train, 100)])
    assert inputs.shape == (len(digits.train.targets), 1, 8, 8)
    assert_close(torch.stack(torch.std_mean(inputs)), torch.tensor([1.0, 0]), rtol=0, atol=1e-4)


def test_ranks_share_out_the_batches_of_one_process(digits):
    def batches(**ranks):
        torch.manual_seed(0)
        return torch.stack([x for x, _ in TrainingLoader(digits, 32, **ranks)])

    assert_close(torch.cat([batches(rank=rank, ranks=2) for rank in (0, 1)], dim=1), batches())


def test_each_image_gets_its_own_shift_and_flip():
    torch.manual_seed(0)
    image = torch.arange(1, 61, dtype=torch.uint8).view(4, 5, 3)
    padded = functional.pad(image, (0, 0, 1, 1, 1, 1))
    crops = [padded[y : y + 4, x : x + 5] for y in range(3) for x in range(3)]
    augmented = shift_and_flip(image.expand(500, -1, -1, -1), 1, flip=True)
    assert rows(augmented) == rows(crops) | rows(crop.flip(1) for crop in crops)


def test_cutout_zeroes_one_square_in_every_channel():
    torch.manual_seed(0)
    holes = cut_out(torch.ones(300, 3, 8, 10), 4) == 0
    assert (holes == holes[:, :1]).all()
    heights, widths = holes[:, 0].any(2).sum(1), holes[:, 0].any(1).sum(1)
    assert set(heights.tolist()) == set(widths.tolist()) == {2, 3, 4}
    assert torch.equal(holes[:, 0].sum((1, 2)), heights * widths)


def test_cifar10_has_its_known_size_and_statistics(data_root):
    cifar = load_dataset(Data("cifar10", validation=0, download=False), data_root)
    assert (len(cifar.train.targets), len(cifar.test.targets), cifar.shape) == (
        50_000,
        10_000,
        (3, 32, 32),
    )
    assert_close(cifar.mean, torch.tensor([0.4914, 0.4822, 0.4465]), rtol=0, atol=1e-4)
    assert_close(cifar.std, torch.tensor([0.2470, 0.2435, 0.2616]), rtol=0, atol=1e-4)


@pytest.mark.parametrize("batch", [2, 7, 5000])
def test_batches_prepared_together_are_those_of_the_definition(digits, batch):
    images = digits.train.inputs.movedim(3, 1).double()
    images = images / 255 if digits.train.inputs.dtype == torch.uint8 else images
    before = digits.train.inputs.clone()
    inputs, targets = zip(*Loader(digits, digits.train, batch), strict=True)
    assert {len(x) for x in inputs[:-1]} <= {batch}
    torch.testing.assert_close(torch.cat(inputs), ((images - digits.mean) / digits.std).float())
    assert torch.cat(targets).equal(digits.train.targets) and digits.train.inputs.equal(before)
