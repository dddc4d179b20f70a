"""The settings of a posterior, and of the calibration in a run's report."""

from dataclasses import dataclass

from bayesnas.settings import Checked, Pruning, Training, setting, with_default


@dataclass
class LaplaceSettings(Checked):
    curvature: str = with_default(Pruning, "curvature", "factored")
    seed: int = with_default(Training, "seed", 0)
    draws: int = setting(32, "networks drawn for each prediction", least=2)
    scale: float | None = setting(None, "multiplies the variances; else it is tuned", least=0)
    training_samples: int | None = setting(
        None, "all that the model was trained on, if the batches are only some", least=1
    )


@dataclass
class Calibrated(Checked):
    """For a command whose run ends with a classifier."""

    calibration: int | None = setting(
        None, "samples a split to calibrate on; 0 is off; else as the run affords", least=0
    )
