# The defaults of bayesnas/identify/settings.py.
{}
