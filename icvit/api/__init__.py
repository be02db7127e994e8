"""icvit for notebooks and other people's programs: a model, a dataset and a scikit-learn transformer."""
