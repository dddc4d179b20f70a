"""`python -m bayesnas.train`"""

from bayesnas.runs.command import main
from bayesnas.train.settings import TrainCommand

if __name__ == "__main__":
    main("train", TrainCommand)
