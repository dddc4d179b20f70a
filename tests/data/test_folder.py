import unicodedata

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image
from torch.testing import assert_close

from bayesnas.data.images import stream_images
from bayesnas.data.load import load_dataset
from bayesnas.data.loader import Loader, TrainingLoader
from bayesnas.data.samples import as_floats
from bayesnas.data.settings import Data
from bayesnas.data.stream import BATCHES_AHEAD, Stream
from tests.data.files import COLOURS, noisy, photos, save


def load(folder, **settings):
    return load_dataset(Data("folder", str(folder), **settings))


def sizes(dataset):
    return [
        part and len(part.targets) for part in (dataset.train, dataset.validation, dataset.test)
    ]


def decoded(*files):
    return as_floats(stream_images([str(file) for file in files]).load())


def palette(**info):
    image = Image.new("P", (6, 6), 1)
    image.putpalette([0, 0, 0, 255, 0, 0])
    image.info |= info
    return image


@pytest.mark.parametrize(
    ("image", "suffix", "colour"),
    [
        (Image.new("L", (9, 6), 51), "bmp", (0.2, 0.2, 0.2)),
        (Image.new("1", (6, 6), 1), "png", (1, 1, 1)),
        (Image.new("LA", (6, 6), (0, 204)), "png", (0.2, 0.2, 0.2)),
        (Image.new("RGBA", (6, 6), (0, 0, 255, 51)), "PNG", (0.8, 0.8, 1)),
        (Image.new("CMYK", (6, 6), (0, 255, 255, 0)), "jpg", (1, 0, 0)),
        (palette(), "gif", (1, 0, 0)),
        (palette(transparency=1), "png", (1, 1, 1)),
        (Image.new("I;16", (6, 6), 13107), "png", (0.2, 0.2, 0.2)),
        (Image.new("I;16B", (6, 6), 13107), "tif", (0.2, 0.2, 0.2)),
        (Image.new("F", (6, 6), 0.2), "tif", (0.2, 0.2, 0.2)),
        (Image.new("RGB", (6, 6), (255, 0, 51)), "jp2", (1, 0, 0.2)),
    ],
)
def test_every_kind_of_pixel_keeps_its_colour(image, suffix, colour, tmp_path):
    plain = save(Image.new("RGB", (6, 6), "lime"), tmp_path / "plain.png")
    both = decoded(save(image, tmp_path / f"odd.{suffix}"), plain)
    wanted = torch.tensor([colour, (0.0, 1, 0)])[:, None, None].expand(2, 6, 6, 3)
    assert_close(both, wanted, rtol=0, atol=0.005)


def test_a_12_bit_sensor_keeps_all_its_levels(tmp_path):
    levels = np.arange(4096, dtype=np.uint16).reshape(64, 64)
    image = decoded(save(Image.fromarray(levels), tmp_path / "deep.png"))
    assert np.array_equal((image[0, ..., 0] * 65535).round(), levels)


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp"])
def test_a_photo_taken_sideways_is_turned_upright(suffix, tmp_path):
    upright = Image.new("RGB", (16, 32))
    upright.paste("white", (0, 0, 16, 16))
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    file = save(upright.rotate(90, expand=True), tmp_path / f"a.{suffix}", exif=exif)
    assert_close(decoded(file)[0], torch.tensor(np.array(upright)) / 255, rtol=0, atol=0.1)


def test_splits_are_found_in_any_case_among_stray_files(tmp_path):
    composed, decomposed = (unicodedata.normalize(form, "café") for form in ("NFC", "NFD"))
    photos(tmp_path / "Train", 4, colours={decomposed: COLOURS["blue"], "Tea": COLOURS["red"]})
    photos(tmp_path / "VALID", 2, colours={composed: COLOURS["blue"]}, suffix="JPG")
    photos(tmp_path / "test", 3, colours={"tea": COLOURS["red"]})
    for stray in (".DS_Store", "Tea/._0.png", "Tea/Thumbs.db", "__MACOSX/1.png", "notes.txt"):
        (tmp_path / "Train" / stray).parent.mkdir(exist_ok=True)
        (tmp_path / "Train" / stray).write_text("stray")
    dataset = load(tmp_path)
    assert dataset.classes == ["Tea", composed] and sizes(dataset) == [8, 2, 3]
    assert (dataset.validation.targets == 1).all() and (dataset.test.targets == 0).all()
    assert not dataset.augmentation.flip


def test_without_splits_each_class_gives_its_share_and_train_can_be_a_class(tmp_path):
    photos(tmp_path, 30, colours={"bus": COLOURS["blue"]})
    photos(tmp_path, 10, colours={"train": COLOURS["red"]})
    dataset = load(tmp_path, test=0.2, validation=0)
    assert dataset.classes == ["bus", "train"] and dataset.test.targets.bincount().tolist() == [
        6,
        2,
    ]
    assert torch.equal(dataset.train.inputs[:, 0, 0, 0] > 100, dataset.train.targets == 1)


@pytest.mark.parametrize(
    ("sides", "size", "shape", "full"),
    [
        ([(40, 30), (30, 40), (90, 60)], None, (30, 30), (30, 30)),
        ([(80, 20), (80, 20), (160, 40)], None, (20, 80), (20, 80)),
        ([(448, 336)] * 3, 32, (24, 32), (168, 224)),
        ([(448, 336)] * 3, 300, (225, 300), (225, 300)),
    ],
)
def test_the_shape_comes_from_the_images(sides, size, shape, full, tmp_path):
    for index, side in enumerate(sides):
        save(Image.new("L", side), tmp_path / str(index) / "a.png")
    dataset = load(tmp_path, size=size)
    assert (dataset.shape, dataset.full_shape) == ((1, *shape), (1, *full))


def test_streaming_gives_the_batches_of_memory_from_any_step_and_rank(tmp_path):
    def batches(dataset, start):
        torch.manual_seed(0)
        stream = TrainingLoader(dataset, 4, rank=1, ranks=2).starting_at(start)
        return [(torch.manual_seed(step), next(stream))[1] for step in range(start, 4)]

    held, streamed = load(photos(tmp_path)), load(tmp_path, memory=0)
    assert isinstance(streamed.train.inputs, Stream) and torch.is_tensor(held.train.inputs)
    assert_close(batches(streamed, 2), batches(held, 0)[2:], rtol=0, atol=0)


def test_a_stream_reads_only_a_little_ahead():
    def indices():
        for batch in torch.arange(100).split(2):
            asked.append(batch)
            yield batch

    asked = []
    stream = Stream(lambda row, *_: torch.tensor([row]), torch.arange(100), (1,), torch.int64)
    assert next(stream.batches(indices())).tolist() == [[0], [1]]
    assert len(asked) == 1 + BATCHES_AHEAD


@pytest.mark.parametrize("name", ["folder", "digits"])
def test_a_pretrained_network_sets_the_shape_and_the_moments(name, tmp_path):
    settings = Data(name, str(photos(tmp_path)) if name == "folder" else None)
    dataset = load_dataset(settings, shape=(3, 24, 24), mean=(0, 0.5, 1), std=(1, 1, 0.5))
    (inputs, _), *_ = Loader(dataset, dataset.test, 1000)
    assert inputs.shape[1:] == dataset.shape == (3, 24, 24)
    plain = as_floats(load_dataset(settings).test.inputs).mean((0, 1, 2))
    wanted = (plain - torch.tensor([0, 0.5, 1])) * torch.tensor([1, 1, 2])
    assert_close(inputs.mean((0, 2, 3)), wanted, rtol=0, atol=0.01)


def test_the_fingerprint_follows_the_content_and_not_the_place(tmp_path):
    here, there = (photos(tmp_path / place, suffix="bmp") for place in "ab")
    assert load(here).fingerprint == load(there).fingerprint
    save(noisy(COLOURS["red"], (12, 12), seed=99), there / "red" / "0.bmp")
    assert load(here).fingerprint != load(there).fingerprint


def test_the_fingerprint_covers_the_whole_of_each_file(tmp_path):
    file = photos(tmp_path, 2, (128, 128), suffix="bmp") / "red/0.bmp"
    before, content = load(tmp_path).fingerprint, bytearray(file.read_bytes())
    content[1000] ^= 1
    file.write_bytes(content)
    assert load(tmp_path).fingerprint != before


@pytest.mark.parametrize(
    ("counts", "wanted"),
    [
        ({"training_set": 5, "test_set": 2}, [10, None, 4]),
        ({"training_set/training_set": 5, "test_set/test_set": 2}, [10, None, 4]),
        ({"train": 5, "eval": 2}, [10, None, 4]),
        ({"train": 5, "dev": 1, "eval": 2}, [10, 2, 4]),
        ({"TrainData": 5, "evaluation": 1, "testset": 2}, [10, 2, 4]),
        ({"pets_train": 5, "pets-val2017": 1, "pets test": 2}, [10, 2, 4]),
    ],
)
def test_splits_are_found_by_their_usual_names(counts, wanted, tmp_path):
    for name, count in counts.items():
        photos(tmp_path / name, count, (4, 4))
    dataset = load(tmp_path, validation=0)
    assert dataset.classes == ["blue", "red"] and sizes(dataset) == wanted


def test_classes_with_folders_inside_may_be_named_like_splits(tmp_path):
    for name in "freight_train", "test_tube", "dev", "beaker":
        photos(tmp_path / name, 1, (4, 4))
    assert load(tmp_path).classes == ["beaker", "dev", "freight_train", "test_tube"]


def test_a_class_of_four_is_in_every_split(tmp_path):
    dataset = load(photos(tmp_path, 4))
    splits = dataset.train, dataset.validation, dataset.test
    assert [split.targets.bincount().tolist() for split in splits] == [[2, 2], [1, 1], [1, 1]]


@pytest.mark.parametrize("suffix", ["jpe", "jp2"])
def test_rarer_suffixes_are_read(suffix, tmp_path):
    assert sizes(load(photos(tmp_path, 2, suffix=suffix))) == [4, None, None]


def test_imagenet_takes_its_validation_folder_for_the_test(data_root):
    dataset = load_dataset(Data("imagenet", str(data_root / "imagenet-sample"), size=32))
    assert sizes(dataset) == [240, 10, 100] and dataset.augmentation.flip
    assert (dataset.shape, dataset.full_shape) == ((3, 32, 32), (3, 224, 224))
