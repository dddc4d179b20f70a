"""`python -m bayesnas.identify`"""

from bayesnas.identify.settings import IdentifyCommand
from bayesnas.runs.command import main

if __name__ == "__main__":
    main("identify", IdentifyCommand)
