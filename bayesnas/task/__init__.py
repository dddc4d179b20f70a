"""How a batch becomes a call, and that call a loss, a score and a curvature."""

from bayesnas.task.batch import Batch, Batches
from bayesnas.task.task import Figures, Task
from bayesnas.task.trial import Loss, task_for

__all__ = ["Batch", "Batches", "Figures", "Loss", "Task", "task_for"]
