"""`model=hf`, from files to a run and back through `predict`."""

import csv
import json
import shutil
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

import bayesnas
from bayesnas.compress import held_out_data
from bayesnas.compress.command_settings import CompressCommand, Model
from bayesnas.compress.settings import Dense
from bayesnas.compress.shipping import write_hugging_face
from bayesnas.compress.text_sources import TextSources
from bayesnas.data.settings import Data
from bayesnas.runs.folder import RunFolder
from tests.commands.cli import command, events, refusal
from tests.compress.test_command import result_of
from tests.data.files import photos
from tests.predict.test_command import printed

hf = pytest.importorskip("transformers")
from tests.compress import tiny_hub  # noqa: E402

CUT = "epochs=0", "cycles=2", "curvature_samples=64", "multiple=1", "device=cpu"


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("hub")
    tiny_hub.classifier(home / "classifier")
    tiny_hub.writer(home / "writer")
    tiny_hub.write_reviews(home / "reviews")
    (home / "plain.txt").write_text((" ".join(tiny_hub.FILLERS) + "\n") * 200)
    return home


def on(home, model, data):
    return "model=hf", f"model.name={home / model}", "dataset=text", f"dataset.path={home / data}"


@pytest.fixture(scope="module")
def finished(home):
    pytest.importorskip("onnxruntime")
    options = "budget.macs=0.5", "sizes=[0.8]", "onnx=true", "quantize=int8"
    return home / "run", result_of(home / "run", *on(home, "classifier", "reviews"), *CUT, *options)


def test_a_text_classifier_ends_as_an_int8_file_beside_the_dense_models_own(finished):
    import onnxruntime

    run, result = finished
    file, dense = result["onnx"], result["dense"]
    assert result["macs"] <= 0.5 * dense["macs"] and result["samples"]["test"] == 40
    assert min(x["test_accuracy"] for x in (result, file, dense, dense["onnx"])) > 0.9
    assert file["quantize"] == dense["onnx"]["quantize"] == "int8"
    assert file["latency_ms"] > 0 and dense["onnx"]["latency_ms"] > 0
    assert list(file["inputs"]) == ["input_ids", "attention_mask"]
    texts = ["the film is very good", "a dull plot"]
    tokens = hf.AutoTokenizer.from_pretrained(run / "dense")(texts, padding=True)
    (logits,) = onnxruntime.InferenceSession(run / "model.onnx").run(None, dict(tokens))
    assert logits.argmax(1).tolist() == [1, 0]


def test_the_report_opens_with_the_verdict_and_ends_with_the_layers(finished):
    page = (finished[0] / "report.html").read_text("utf-8")
    parts = "Test accuracy:", "Size:", "Speed in onnxruntime (int8)", "before and after"
    parts += "score against size and latency", "Settings", "left whole, because"
    assert sorted(parts, key=page.index) == list(parts)


def test_the_saved_form_loads_onto_the_dense_model(finished, home):
    run, result = finished
    dense = hf.AutoModelForSequenceClassification.from_pretrained(home / "classifier")
    for folder, figures in (run, result), (run / "model-0.8", result["sizes"][0]):
        assert bayesnas.load(folder, dense).num_parameters() == figures["params"]


def test_predict_scores_and_classifies_texts(finished, tmp_path, capsys):
    run, result = finished
    scores = json.loads(printed(capsys, f"run={run}"))
    assert scores["loss"] == pytest.approx(result["test_loss"], abs=1e-4)
    file = tmp_path / "new.csv"
    file.write_text('id;label;sentence\n1;negative;"a dull film"\n2;=positive;@the plot is fine\n')
    other = json.loads(printed(capsys, f"run={run}", "dataset=text", f"dataset.path={file}"))
    assert other["accuracy"] == 1
    rows = csv.reader(printed(capsys, f"run={run}", f"files={file}").splitlines())
    assert [row[:2] for row in rows] == [
        ["sentence", "class"],
        ["a dull film", "NEGATIVE"],
        ["'@the plot is fine", "'=POSITIVE"],
    ]


def test_changed_texts_do_not_resume(finished, home, capsys):
    (file := home / "reviews/train.tsv").write_text(
        (before := file.read_text()) + "a bad film\t0\n"
    )
    try:
        arguments = *on(home, "classifier", "reviews"), f"out={finished[0]}"
        assert "the data have changed" in refusal(capsys, "compress", *arguments)
    finally:
        file.write_text(before)


def test_a_language_model_is_scored_once_on_a_part_of_costly_text(home, tmp_path, capsys):
    limits = {"COSTLY_MACS": 1, "MOST_MACS": 1, "LEAST_WINDOWS": 3}
    options = *on(home, "writer", "plain.txt"), *CUT, "budget.macs=0.7", "batch_size=8"
    with (
        mock.patch.multiple(held_out_data, **limits),
        mock.patch.object(held_out_data, "score", wraps=held_out_data.score) as scored,
    ):
        result = result_of(run := tmp_path / "run", *options)
    assert result["samples"] == {"validation": 3, "test": 3}
    assert scored.call_count == 2  # the test data, for each network
    assert "validation/loss" not in events(run).Tags()["scalars"]
    assert result["test_perplexity"] < 3 and result["validation_perplexity"] < 3
    assert json.loads(printed(capsys, f"run={run}"))["perplexity"] < 3
    (tmp_path / "lines.txt").write_text("the film\n")
    written = printed(capsys, f"run={run}", f"files={tmp_path / 'lines.txt'}", "tokens=3")
    assert written.splitlines() == ["text,continuation", "the film,plot is a"]


def test_an_image_classifier_gets_a_head_for_the_classes(tmp_path, capsys):
    photos(tmp_path / "photos", 20)
    model = "model=hf", f"model.name={tiny_hub.viewer(tmp_path / 'vit')}"
    data = "dataset=folder", f"dataset.path={tmp_path / 'photos'}", "calibration=4"
    result = result_of(run := tmp_path / "run", *model, *data, *CUT, "budget.macs=0.8")
    assert result["test_accuracy"] == 1 and "2 were fitted" in result["start"]["head"]
    assert hf.AutoConfig.from_pretrained(run / "dense").id2label == {0: "blue", 1: "red"}
    assert json.loads(printed(capsys, f"run={run}", "posterior=true"))["accuracy"] == 1


def test_columns_of_labels_follow_the_heads_order(home, tmp_path):
    rows = [f"{text},{label},{1 - label}" for text, label in tiny_hub.reviews(40)]
    (file := tmp_path / "a.csv").write_text("\n".join(["text,=positive,negative", *rows]))
    data = Data("text", str(file), targets=["=positive", "negative"])
    model = Model("hf", str(home / "classifier"))
    sources = TextSources(CompressCommand(model=model, dataset=data, loss="bce"))
    start = sources.starting_point(torch.device("cpu"))
    train = start.dataset.train
    assert start.dataset.classes == ["negative", "=positive"] and start.as_given
    assert train.targets[:, 1].equal(train.inputs[:, 0] % 2 * 1.0)


def test_a_uniform_result_has_a_folder_for_from_pretrained(home, tmp_path):
    model, data = Model("hf", str(home / "classifier")), Data("text", str(home / "reviews"))
    settings = CompressCommand(model=model, dataset=data, out=str(tmp_path))
    start = TextSources(settings).starting_point(torch.device("cpu"))
    for _ in range(2):  # as after a stop
        write_hugging_face(RunFolder("compress", settings), start, start.model, uniform=True)
    classify = hf.pipeline("text-classification", str(tmp_path / "pretrained"), device="cpu")
    assert classify("a dull film")[0]["label"] == "NEGATIVE"


def test_other_labels_get_a_head_that_trains(home, tmp_path):
    rows = [f"{text},{'abc'[row % 3]}" for row, (text, _) in enumerate(tiny_hub.reviews(40))]
    (file := tmp_path / "a.csv").write_text("\n".join(["text,label", *rows]))
    model, data = Model("hf", str(home / "classifier")), Data("text", str(file))
    sources = TextSources(CompressCommand(model=model, dataset=data, dense=Dense(epochs=2)))
    start = sources.starting_point(torch.device("cpu"))
    assert (start.model.classifier.out_features, start.dense_epochs) == (3, 2)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("model.name=null", "needs model.name"),
        ("model.name=./nowhere", "is no folder"),
        ("model.name=./own-code", "needs code of its own"),
        ("model.name=./no-tokenizer", "tokenizer"),
        ("model.name=HOME/writer", "it has no weights for score.weight"),
        ("model.arguments={trust_remote_code:true}", "never runs"),
        ("model.arguments={depth:1}", "has depth, which the config"),
        ("dataset.path=HOME/plain.txt", "Cannot build"),
        ("dataset.path=moods.csv", "its labels are NEGATIVE, =POSITIVE"),
        ("dataset.path=swapped.csv", "no better than chance"),
        ("dataset.length=64", "more than the 32 tokens"),
        ("model=lenet300", "needs a tokenizer"),
    ],
)
def test_a_mistake_gets_one_line_and_leaves_nothing(
    arguments, cause, home, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    for name, labels in {"moods.csv": ("sad", "glad"), "swapped.csv": "10"}.items():
        rows = [f"{text},{labels[label]}" for text, label in tiny_hub.reviews(60)]
        Path(name).write_text("\n".join(["text,label", *rows]))
    shutil.copytree(home / "classifier", "no-tokenizer", ignore=shutil.ignore_patterns("token*"))
    Path("own-code").mkdir()
    config = {"model_type": "novel", "auto_map": {"AutoConfig": "novel.Config"}}
    Path("own-code/config.json").write_text(json.dumps(config))
    Path("own-code/novel.py").write_text("open('it ran', 'w')")
    before = set(tmp_path.iterdir())
    given = *on(home, "classifier", "reviews"), arguments.replace("HOME", str(home))
    assert cause in refusal(capsys, "compress", *given)
    assert set(tmp_path.iterdir()) == before


def test_the_absence_of_transformers_gets_the_install_line(home, capsys):
    with mock.patch.dict(sys.modules, transformers=None):
        line = refusal(capsys, "compress", *on(home, "classifier", "reviews"))
    assert line.endswith("pip install transformers")


def test_other_commands_refuse_texts(capsys):
    assert command("search", "dataset=text") == 2
    assert "is for bayesnas.compress" in capsys.readouterr().err
