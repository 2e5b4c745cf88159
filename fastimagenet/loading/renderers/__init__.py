"""Ways to turn a plan into pixels."""
