"""`python -m bayesnas.compress`"""

import re
import sys

from bayesnas.compress.command_settings import CompressCommand
from bayesnas.data.tables.column_names import with_names_quoted
from bayesnas.runs.command import main

if __name__ == "__main__":
    # Hydra would take an import path for the name of a file in conf/model.
    for index, argument in enumerate(sys.argv):
        if re.fullmatch(r"model=\w+([.:]\w+)+", argument):
            sys.argv[index : index + 1] = ["model=own", argument.replace("=", ".name=")]
    sys.argv[1:] = map(with_names_quoted, sys.argv[1:])
    main("compress", CompressCommand)
