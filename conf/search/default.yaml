# The defaults of bayesnas/search/settings.py.
{}
