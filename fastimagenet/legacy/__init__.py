"""The 2018 command line, translated into a recipe and a run."""
