# The defaults are the published recipe.
{}
