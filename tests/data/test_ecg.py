from dataclasses import replace

import pytest
import torch
from sklearn import metrics
from torch import nn

from bayesnas.data.augment import shift_in_time
from bayesnas.data.ecg import WINDOW, cut_windows, read_ecg
from bayesnas.data.load import load_dataset
from bayesnas.data.loader import Loader
from bayesnas.data.scores import score
from bayesnas.data.settings import Data
from tests.data.files import ecg_records


@pytest.fixture(scope="module")
def ecg(tmp_path_factory):
    root = tmp_path_factory.mktemp("data")
    ecg_records(root / "training2017")
    return load_dataset(Data("ecg", test=0.3, validation=0.2), root)


def test_windows_cover_the_standardised_record_and_pad_a_short_one():
    record = torch.arange(7000.0)
    windows, standard = cut_windows(record), (record - record.mean()) / record.std(correction=0)
    torch.testing.assert_close(windows, standard.unfold(0, WINDOW, 2000))
    (short,) = cut_windows(record[:2000])
    assert short[:2000].all() and not short[2000:].any()


def test_no_record_is_in_two_splits(ecg):
    records = [set(split.records.tolist()) for split in (ecg.train, ecg.validation, ecg.test)]
    assert list(map(len, records)) == [24, 4, 12] and len(set.union(*records)) == 40
    assert torch.equal(ecg.train.targets, ecg.train.records % 4) and ecg.shape == (1, WINDOW)


def test_scores_are_those_of_whole_records(ecg):
    torch.manual_seed(0)
    model, split = nn.Sequential(nn.Flatten(), nn.Linear(WINDOW, 4)), ecg.train
    split = replace(split, targets=split.targets.where(split.records > 15, 0))  # imbalanced
    (inputs, targets), *_ = Loader(ecg, split, 1000)
    own = [split.records == record for record in split.records.unique()]
    truth = [int(targets[rows][0]) for rows in own]
    guesses = [int(model(inputs[rows]).softmax(1).mean(0).argmax()) for rows in own]
    scores = score(model, Loader(ecg, split, 7))
    assert [scores[name] for name in ("accuracy", "balanced_accuracy", "f1")] == pytest.approx(
        [
            metrics.accuracy_score(truth, guesses),
            metrics.balanced_accuracy_score(truth, guesses),
            metrics.f1_score(truth, guesses, labels=[0, 1, 2], average="macro"),
        ]
    )


def test_each_signal_gets_its_own_shift():
    torch.manual_seed(0)
    signals = torch.tensor([[1, 4], [2, 5], [3, 6]]).expand(50, 3, 2)
    shifted = {tuple(signal[:, 1].tolist()) for signal in shift_in_time(signals, 1)}
    assert shifted == {(0, 4, 5), (4, 5, 6), (5, 6, 0)}


def test_the_challenge_records_have_their_final_labels(data_root):
    split = read_ecg(data_root, Data("ecg")).train
    labels = dict(zip(split.records.tolist(), split.targets.tolist(), strict=True))
    text = (data_root / "training2017" / "REFERENCE-v3.csv").read_text()
    assert torch.tensor([*labels.values()]).bincount().tolist() == [
        text.count(f",{c}") for c in "NAO~"
    ]
