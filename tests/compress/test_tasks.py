"""`compress` and `search` with the user's own batches, loss, optimiser and score."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset
from torchvision.models import detection
from torchvision.models.detection.anchor_utils import AnchorGenerator

from bayesnas.compress import Budget, compress
from bayesnas.errors import UserError
from bayesnas.search import Choice, search

QUICK = {"epochs": 1, "cycles": 2, "curvature_samples": 32}
UNTAUGHT = QUICK | {"distil": 0}  # an untrained model cannot teach


class Fusion(nn.Module):
    """Half of each source's units are noise that the head all but ignores."""

    def __init__(self, middle=nn.Identity):
        super().__init__()
        self.image, self.table = nn.Conv2d(1, 16, 3), nn.Linear(4, 16)
        self.middle, self.head = middle(), nn.Linear(32, 3)
        self.head.weight.data[:, ::2] *= 1e-3

    def forward(self, image, table):
        parts = self.image(image).relu().mean((2, 3)), self.table(table).relu()
        return {"logits": self.head(self.middle(torch.cat(parts, 1))), "table": table}


def choice():
    return Choice({"linear": nn.Linear(32, 32), "none": nn.Identity()})


@pytest.fixture
def data():
    torch.manual_seed(0)
    return torch.randn(128, 1, 4, 4), torch.randn(128, 4), torch.randint(3, (128,))


def dice(outputs, labels):
    chances, wanted = outputs["logits"].softmax(1), F.one_hot(labels, 3)
    return 1 - (2 * (chances * wanted).sum(0) / (chances + wanted).sum(0)).mean()


@pytest.mark.parametrize("curvature", ["factored", "diagonal"])
@pytest.mark.parametrize("loss", [None, dice])
def test_any_loss_finds_the_units_that_matter(loss, curvature, data):
    settings = QUICK | {"loss": loss, "curvature": curvature, "multiple": 1, "epochs": 0}
    result = compress(Fusion(), DataLoader(TensorDataset(*data), 32), **settings)
    assert result.macs <= result.dense.macs / 2
    assert all(unit % 2 for unit in result.plan.kept["head.weight"][1])


def test_without_labels_the_dense_model_teaches(data):
    batches = [{"image": x, "table": t} for x, t, _ in DataLoader(TensorDataset(*data), 32)]
    result = compress(Fusion(), batches, budget=0.6, **QUICK)
    assert result.dense.score == 0 and -1e-3 < result.score < 0
    found = search(Fusion(choice), batches, **QUICK)
    assert found.score < 0 and len(found.chosen["middle"]) == 1


@pytest.mark.parametrize(("run", "middle"), [(compress, nn.Identity), (search, choice)])
def test_the_users_optimiser_schedule_and_score(run, middle, data):
    made, scored = [], []

    def optimizer(parameters):
        made.append(torch.optim.AdamW(parameters, 1e-3))
        return made[-1]

    def score(model):
        assert type(model) is Fusion and not model.training
        scored.append(sum(parameter.numel() for parameter in model.parameters()))
        return scored[-1]

    def schedule(optimizer, steps):
        return torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.5, steps)

    keywords = {"optimizer": optimizer, "schedule": schedule, "score": score, "loss": dice}
    result = run(Fusion(middle), DataLoader(TensorDataset(*data), 8), **keywords, **QUICK)
    (group,) = (adam := made.pop()).param_groups
    assert not made and group["lr"] == pytest.approx(5e-4)
    assert {int(state["step"]) for state in adam.state.values()} == {16}
    assert all(adam.state[p]["exp_avg"].shape == p.shape for p in group["params"])
    assert result.score == result.params == sum(p.numel() for p in group["params"])
    assert result.dense.score == result.dense.params


def test_the_score_is_that_of_the_validation_data(data):
    *inputs, labels = data
    held_out = [
        ((inputs[0][rows], inputs[1][rows]), labels[rows]) for rows in torch.arange(50).split(32)
    ]
    result = compress(
        Fusion(), DataLoader(TensorDataset(*data), 32), validation=held_out, **UNTAUGHT
    )
    for network in result, result.dense:
        right = network.model(*inputs)["logits"].argmax(1) == labels
        assert network.score == pytest.approx(right[:50].float().mean())


def test_what_keep_names_stays_whole(data):
    loader = DataLoader(TensorDataset(*data), 32)
    result = compress(Fusion(), loader, keep=["tab*"], **UNTAUGHT)
    assert result.widths["table"] == 16 and result.left_whole["table"] == "named by keep"
    model = Fusion(lambda: nn.Sequential(choice(), choice()))
    found = search(model, loader, keep=["middle.0"], **QUICK)
    assert [len(each.candidates) for each in found.model.middle] == [2, 1]
    assert list(found.chosen) == ["middle.1"]


def test_progress_is_shown_only_if_asked_for_or_at_a_terminal(data, capsys):
    loader = DataLoader(TensorDataset(*data), 32)
    with torch.no_grad():
        compress(Fusion(), loader, **UNTAUGHT)
    assert not capsys.readouterr().err
    compress(Fusion(), loader, progress=True, **UNTAUGHT)
    assert "validation accuracy" in capsys.readouterr().err


def test_a_batch_of_one_and_a_batch_without_any_label():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 3))
    sizes = {8: torch.randint(3, (8,)), 5: torch.full((5,), -100), 1: torch.tensor([1])}
    batches = [(torch.randn(size, 4), labels) for size, labels in sizes.items()]
    for loader in batches, DataLoader(TensorDataset(*batches[0]), 1):
        small = compress(model, loader, **QUICK | {"epochs": 3}).model
        assert small(torch.randn(2, 4)).isfinite().all()


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"optimiser": None}, "did you mean optimizer"),
        ({"optimizer": "adam"}, "optimizer= must be like"),
        (
            {"optimizer": lambda _: torch.optim.SGD(Fusion().parameters())},
            "parameters that it is given",
        ),
        ({"schedule": lambda optimizer: None}, "schedule= must be like"),
        ({"score": lambda model: "good"}, r"score\(model\) must give a number"),
        ({"validation": []}, "validation batches must have a length"),
        ({"validation": [(torch.ones(2), torch.ones(2))]}, "does not fit"),
        ({"keep": ["tabel"]}, "names none of the layers, such as table"),
        ({"keep": ["image"]}, "smallest network has"),
        ({"budget": "half"}, "must be a Budget"),
    ],
)
def test_a_mistake_is_named_before_any_work(keywords, message, data, monkeypatch):
    monkeypatch.setattr("bayesnas.compress.pipeline.Compression.run", None)
    with pytest.raises(UserError, match=message):
        compress(Fusion(), DataLoader(TensorDataset(*data), 32), **keywords)


def test_a_detector_gives_its_losses_only_in_training():
    torch.manual_seed(0)
    backbone = nn.Sequential(nn.Conv2d(3, 16, 8, 8), nn.BatchNorm2d(16), nn.ReLU())
    backbone.append(nn.Conv2d(16, 32, 1)).out_channels = 32
    anchors = AnchorGenerator(((8,),), ((1.0,),))
    model = detection.FCOS(backbone, 3, min_size=32, max_size=48, anchor_generator=anchors)
    target = {"boxes": torch.tensor([[2.0, 3, 20, 25]]), "labels": torch.tensor([1])}
    samples = [(torch.rand(3, 32, 32 + index), target) for index in range(9)]
    loader = DataLoader(samples, 3, collate_fn=lambda batch: tuple(zip(*batch, strict=True)))
    result = compress(model, loader, budget=Budget(macs=0.6), **QUICK)
    assert type(result.model) is detection.FCOS and result.macs <= 0.6 * result.dense.macs
    assert result.score < 0
    assert result.model([torch.rand(3, 50, 70)])[0].keys() == {"boxes", "scores", "labels"}


class Particular(nn.Module):
    """It needs its feature map in the usual memory order, and its last layer in float32."""

    def __init__(self, middle=nn.Identity):
        super().__init__()
        self.conv, self.hidden = nn.Conv2d(3, 16, 3), nn.Linear(64, 32)
        self.middle, self.head = middle(), nn.Linear(32, 3)

    def forward(self, x):
        x = self.middle(self.hidden(self.conv(x).relu().view(len(x), -1)).relu())
        with torch.autocast("cpu", enabled=False):
            return self.head(x.float())


@pytest.mark.parametrize("precision", ["32", "bf16-mixed"])
@pytest.mark.parametrize("budget", [Budget(macs=0.7), Budget(latency=1e4)], ids=["macs", "time"])
def test_a_model_may_insist_on_its_memory_order_and_precision(budget, precision):
    torch.manual_seed(0)
    inputs = torch.randn(64, 3, 4, 4)
    loader = DataLoader(TensorDataset(inputs, torch.randint(3, (64,))), 16)
    options = {"budget": budget, "precision": precision, "device": "cpu"}
    small = compress(Particular(), loader, **options, **UNTAUGHT)
    assert small.macs <= (budget.macs or 1) * small.dense.macs
    options["budget"] = budget if budget.latency else Budget()
    found = search(Particular(choice), loader, **options, **QUICK)
    assert small.model(inputs).shape == found.model(inputs).shape == (64, 3)
