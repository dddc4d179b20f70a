"""`python -m bayesnas.search`"""

from bayesnas.runs.command import main
from bayesnas.search.settings import SearchCommand

if __name__ == "__main__":
    main("search", SearchCommand)
