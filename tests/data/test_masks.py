import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.metrics import jaccard_score

from bayesnas.data.load import load_dataset
from bayesnas.data.loader import TrainingLoader
from bayesnas.data.masks import MaskTraining, read_masks
from bayesnas.data.metrics import mask_scores
from bayesnas.data.settings import Data
from bayesnas.errors import UserError
from tests.data.files import save, scenes


def read(folder, **settings):
    return read_masks(Data("masks", str(folder), **settings))


def test_both_layouts_and_all_lossless_forms_of_a_mask_read_alike(tmp_path):
    for split in "train", "val":
        scenes(tmp_path / "a" / split, 4)
        for index, mode in enumerate(["P", "RGB", "I;16", "LA"]):
            image, mask = (
                Image.open(tmp_path / f"a/{split}/{kind}/{index}.png")
                for kind in ("images", "masks")
            )
            save(image, tmp_path / f"b/Images/{split}/{index}.bmp")
            save(mask.convert(mode), tmp_path / f"b/annotations/{split}/{index}_mask.png")
    first, second = read(tmp_path / "a"), read(tmp_path / "b")
    assert first.validation.targets.equal(second.validation.targets)
    assert first.train.inputs.load().equal(second.train.inputs.load())


def test_an_ignored_label_and_names(tmp_path):
    (scenes(tmp_path, 3, labels=(0, 1, 255, 7)) / "classes.txt").write_text("\ufeffsky\r\nroad\r\n")
    source = read(tmp_path, ignore=7)
    assert source.classes == ["sky", "road"]
    assert source.train.targets.unique().tolist() == [0, 1, 255]


def test_masks_follow_their_images_through_resizing_and_mirroring(tmp_path):
    dataset = load_dataset(Data("masks", str(scenes(tmp_path, 12, (200, 70))), size=128))
    assert dataset.shape == (3, 32, 128)
    for images, masks in MaskTraining(TrainingLoader(dataset, 8), flip=True):
        assert (images.argmax(1) == masks)[masks < 3].float().mean() > 0.97


def test_mean_iou_is_scikit_learns():
    torch.manual_seed(0)
    logits, masks = torch.randn(4, 3, 5, 5), torch.randint(4, (4, 5, 5))
    counted, masks = masks < 3, masks.masked_fill(masks == 3, 255).byte()
    found = mask_scores(zip(logits.split(3), masks.split(3), strict=True), 3)["mean_iou"]
    wanted = jaccard_score(masks[counted], logits.argmax(1)[counted], average="macro")
    assert found == pytest.approx(wanted)


def test_a_changed_mask_changes_the_fingerprint(tmp_path):
    before = read(scenes(tmp_path, 3)).fingerprint
    save(Image.new("L", (24, 16), 1), tmp_path / "masks/1.png")
    assert read(tmp_path).fingerprint != before


@pytest.mark.parametrize(
    ("name", "image", "cause"),
    [
        ("images/new.png", Image.new("RGB", (24, 16)), "has no mask of its name"),
        ("masks/0.png", Image.new("RGB", (24, 16), "red"), "has colours"),
        ("masks/0.png", Image.new("L", (16, 24)), "is 16 x 24 pixels, but its image is 24 x 16"),
        ("masks/0.png", Image.fromarray(np.full((16, 24), 300, np.uint16)), "the label 300"),
        ("masks/0.jpg", Image.new("L", (24, 16)), "are masks of one image"),
    ],
)
def test_a_bad_file_is_named(name, image, cause, tmp_path):
    save(image, scenes(tmp_path, 3) / name)
    with pytest.raises(UserError, match=cause):
        read(tmp_path)
