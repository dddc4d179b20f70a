"""How `factored` ranks the gates of a supernet that is trained on CIFAR-10, against `exact`."""

from scipy.stats import spearmanr

from bayesnas.curvature import gate_curvature
from bayesnas.data.load import load_dataset
from bayesnas.data.loader import Loader, TrainingLoader
from bayesnas.data.settings import Data
from bayesnas.engine.hardware import Hardware
from bayesnas.engine.rounds import Calibration
from bayesnas.models.cells import space
from bayesnas.models.supernet import Supernet
from bayesnas.settings import Training
from tools.benchmarks.gated_training import gated_trainer


def run(device):
    settings = Training(epochs=1, lr=0.1, device=device)
    Hardware(settings).seed(0)
    dataset = load_dataset(Data("cifar10", limit=6400, size=16))
    supernet = Supernet(space("darts", dataset.shape, len(dataset.classes), cells=5))
    supernet.balance()
    trainer = gated_trainer(supernet, TrainingLoader(dataset, 64, device), settings)
    trainer.train()
    batches = list(Loader(dataset, dataset.train.subset(slice(512)), 64, device))
    Calibration(trainer, 512).refresh_norms(list(map(trainer.task.load, batches)))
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
