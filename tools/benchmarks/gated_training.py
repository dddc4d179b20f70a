"""A trainer for a supernet's weights and gates, without the search around it."""

from bayesnas.engine.descent import Descent, cosine, sgd, trainable
from bayesnas.engine.hardware import Hardware
from bayesnas.engine.trainer import Stage, Trainer
from bayesnas.models.supernet import Supernet

GATE_LR = 0.1


def gated_trainer(model, batches, settings, replays=False):
    trainer = Trainer(model, batches, settings, Hardware(settings), replays=replays)
    if isinstance(model, Supernet):
        trainer.hardware.place(model)
        decay, gates = cosine(0, trainer.total), sgd(settings, lr=GATE_LR, weight_decay=0)
        descents = [
            Descent(trainable(model.model, "model"), sgd(settings), decay),
            Descent(trainable(model.gate, "gate"), gates, decay),
        ]
        trainer.begin(Stage(batches, trainer.figures, descents))
    return trainer
