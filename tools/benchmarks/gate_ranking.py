"""How `factored` ranks the gates of a supernet that is trained on CIFAR-10, against `exact`.

    python -m tools.benchmarks.gate_ranking CHECKPOINT

The checkpoint is one of a default search, copied before its first cycle.
"""

import sys
from pathlib import Path

import torch
from scipy.stats import spearmanr
from torch.optim.swa_utils import update_bn

from bayesnas.curvature import gate_curvature
from bayesnas.data.load import load_dataset
from bayesnas.data.loader import Loader
from bayesnas.engine.trainer import within
from bayesnas.models.supernet import DartsSupernet
from bayesnas.runs import checkpoint
from bayesnas.settings import Data

if __name__ == "__main__":
    torch.manual_seed(0)
    dataset = load_dataset(Data("cifar10", limit=512))
    batches = list(Loader(dataset, dataset.train, 32))
    supernet = DartsSupernet(dataset.shape, len(dataset.classes))
    supernet.load_state_dict(within(checkpoint.read(Path(sys.argv[1])), "model"))
    update_bn(batches[:8], supernet)
    exact, factored = (
        gate_curvature(supernet, batches, method=method)["gate.weight"].flatten()
        for method in ("exact", "factored")
    )
    print(f"{len(exact)} gates: rank correlation {spearmanr(factored, exact).statistic:.4f}")
    print(f"median ratio {(factored / exact).median():.3f}")
