"""The settings of a posterior, and of the calibration in a run's report."""

from dataclasses import dataclass

from bayesnas.errors import UserError
from bayesnas.settings import Checked, Pruning, Training, setting, with_default

COVARIANCES = ("kronecker", "diagonal")


@dataclass
class LaplaceSettings(Checked):
    curvature: str = with_default(Pruning, "curvature", "factored")
    covariance: str | None = setting(
        None, "by default kronecker, if the model can be linearised", choices=COVARIANCES
    )
    prior: float = setting(1e4, "a Kronecker layer's prior variance over its mean square", above=0)
    tolerance: float = setting(
        3.0, "nats of validation log-likelihood given up for a wider Kronecker posterior", above=0
    )
    seed: int = with_default(Training, "seed", 0)
    draws: int = setting(32, "networks drawn for each prediction", least=2)
    scale: float | None = setting(None, "multiplies the variances; else it is tuned", least=0)
    training_samples: int | None = setting(
        None, "all that the model was trained on, if the batches are only some", least=1
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.covariance, self.curvature) == ("kronecker", "diagonal"):
            raise UserError("curvature=diagonal has no Kronecker factors: use factored or exact.")


@dataclass
class Calibrated(Checked):
    """For a command whose run ends with a classifier."""

    calibration: int | None = setting(
        None, "samples a split to calibrate on; 0 is off; else as the run affords", least=0
    )
