# The defaults of bayesnas/train/settings.py.
{}
