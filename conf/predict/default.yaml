# The defaults of bayesnas/predict/settings.py.
{}
