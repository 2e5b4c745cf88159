"""Training and evaluation, on one process or many."""
