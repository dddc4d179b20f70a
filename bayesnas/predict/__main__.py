"""`python -m bayesnas.predict`"""

from bayesnas.predict.settings import PredictCommand
from bayesnas.runs.command import main

if __name__ == "__main__":
    main("predict", PredictCommand)
