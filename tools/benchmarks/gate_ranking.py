"""How `factored` ranks the gates of a supernet that is trained on CIFAR-10, against `exact`."""

from scipy.stats import spearmanr

from bayesnas.curvature import gate_curvature
from bayesnas.data.load import load_dataset
from bayesnas.data.loader import Loader, TrainingLoader
from bayesnas.engine.hardware import Hardware
from bayesnas.engine.trainer import Trainer
from bayesnas.models.cells import space
from bayesnas.models.supernet import Supernet
from bayesnas.settings import Data, Training


def run(device):
    settings = Training(epochs=1, lr=0.1, device=device)
    hardware = Hardware(settings)
    hardware.seed(0)
    dataset = load_dataset(Data("cifar10", limit=6400, size=16))
    supernet = Supernet(space("darts", dataset.shape, len(dataset.classes), cells=5))
    supernet.balance()
    trainer = Trainer(
        supernet, TrainingLoader(dataset, 64, device), settings, hardware, gate_lr=0.1
    )
    trainer.train()
    batches = list(Loader(dataset, dataset.train.subset(slice(512)), 64, device))
    trainer.refresh_norms(batches)
    exact, factored = (
        gate_curvature(supernet, batches, method=method)["gate.weight"].cpu()
        for method in ("exact", "factored")
    )
    correlation = spearmanr(factored, exact).statistic
    yield {
        "gates": len(exact),
        "rank correlation": correlation,
        "median ratio": float((factored / exact).median()),
        "ok": correlation >= 0.98,
    }
