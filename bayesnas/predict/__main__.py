"""`python -m bayesnas.predict`"""

import sys

from bayesnas.data.tables.column_names import with_names_quoted
from bayesnas.predict.settings import PredictCommand
from bayesnas.runs.command import main

if __name__ == "__main__":
    sys.argv[1:] = map(with_names_quoted, sys.argv[1:])
    main("predict", PredictCommand)
