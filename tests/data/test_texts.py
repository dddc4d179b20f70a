"""Tables of texts and numbers, and their batches."""

from types import SimpleNamespace

import pytest
import torch

from bayesnas.data.columns import read_labelled
from bayesnas.data.load import checked_splits, load_dataset
from bayesnas.data.settings import Data
from bayesnas.data.text import read_text, text_dataset
from bayesnas.data.text_loader import TextLoader, TextTraining
from bayesnas.errors import UserError

TEXTS = ['"Great", he said', "dull; label, slow"]


def read(file, content, **settings):
    file.write_bytes(content.encode())
    source, texts = read_labelled(Data("text", str(file), **settings), "class", texts=True)
    return texts[:, 0].tolist(), [source.classes[number] for number in source.train.targets]


@pytest.mark.parametrize(
    "content",
    [
        'text,label\n"""Great"", he said",1\n"dull; label, slow",0\n',
        'text\tlabel\n"Great", he said\t1\ndull; label, slow\t0\n',
        'text\tlabel\n"""Great"", he said"\t1.0\ndull; label, slow\t0.000e+00',
        '\ufeffMy films\r\n\r\n;Label;Review\r\n0;1;"""Great"", he said"\r\n;;\r\n'
        '1;0;"dull; label, slow"\r\n',
    ],
)
def test_tables_as_programs_save_them_read_alike(content, tmp_path):
    assert read(tmp_path / "a.csv", content) == (TEXTS, ["1", "0"])


def test_a_text_may_span_lines_and_labels_differ_in_case(tmp_path):
    content = 'mood,remark,by\nGood,"one\ntwo",x\ngood. ,three,y\nbad,four,z\nGood,five,x\n'
    found = read(tmp_path / "a.csv", content, inputs=["remark"], targets=["mood"])
    assert found == (["one\ntwo", "three", "four", "five"], ["Good", "Good", "bad", "Good"])


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("fine,1\ndull,0\n", "has no column called label"),
        ("a,b,label\nfine,x,1\n", "Which of 'a', 'b', 'label'"),
        ("text,label\nfine,1\ndull, slow,0\n", "line 3: there are 3 cells"),
        ('text,label\n"fine,1\nit is "dull,0\nok,1\n', "from line 2 on"),
        ("text,label\nfine,\ndull,0\n", "line 2, column label: the value is missing"),
        ("text,label\nfine,good\ndull,#REF!\n", "'#REF!' among its labels"),
        ("text,label\nfine,1\ndull,0\nslow,about 0\n", "'about 0' among its labels"),
        ("text,label\nfine,0.5\ndull,0\n", "compress with loss=mse"),
    ],
)
def test_a_table_that_could_be_misread_is_refused(content, cause, tmp_path):
    with pytest.raises(UserError, match=cause):
        read(tmp_path / "a.csv", content)


def test_a_folder_of_splits_may_have_other_files_and_test_data_without_labels(tmp_path):
    rows = "a;b;class\n" + "1,5;2;x\n2,5;3;y\n" * 5
    files = {"iris_train.csv": rows, "dev.csv": rows, "test.csv": "a;b\n1;2", "README.md": "Hi"}
    for name, content in files.items():
        (tmp_path / name).write_text(content)
    dataset = load_dataset(Data("table", str(tmp_path)))
    assert (dataset.shape, dataset.columns, dataset.classes) == ((2,), ("a", "b"), ["x", "y"])
    assert dataset.test.inputs[:2].tolist() == [[1.5, 2], [2.5, 3]]


@pytest.fixture
def reviews(tmp_path):
    pytest.importorskip("transformers")
    from tests.compress.tiny_hub import tokenizer, write_reviews

    data = Data("text", str(write_reviews(tmp_path / "reviews")))
    source, corpus = read_text(data, "class", tokenizer())
    return text_dataset(source, corpus, *checked_splits(source, data))


def test_batches_are_padded_only_to_their_longest_text(reviews):
    training = TextTraining(reviews, 8, SimpleNamespace(device="cpu", rank=0, ranks=1))
    for loader in training, TextLoader(reviews, reviews.train, 8):
        masks = [inputs["attention_mask"] for inputs, _ in loader]
        assert len(masks) == len(loader) and all(mask[:, -1].any() for mask in masks)
        assert torch.cat([mask.flatten() for mask in masks]).float().mean() > 0.8


def test_a_resumed_epoch_and_two_ranks_get_the_same_texts(reviews):
    def tokens(index, rank=0, ranks=1):
        torch.manual_seed(0)
        loader = TextTraining(reviews, 8, SimpleNamespace(device="cpu", rank=rank, ranks=ranks))
        return [inputs["input_ids"].sum(1).tolist() for inputs, _ in loader.starting_at(index)]

    assert tokens(11) == tokens(0)[11:]
    assert tokens(0, 1, 2) == [batch[1::2] for batch in tokens(0)]
