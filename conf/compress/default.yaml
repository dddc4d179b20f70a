# The defaults of bayesnas/compress/settings.py, and of the model's file in conf/model.
{}
