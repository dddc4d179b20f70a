"""`python -m bayesnas.search`"""

import sys

from bayesnas.data.tables.column_names import with_names_quoted
from bayesnas.runs.command import main
from bayesnas.search.settings import SearchCommand

if __name__ == "__main__":
    sys.argv[1:] = map(with_names_quoted, sys.argv[1:])
    main("search", SearchCommand)
