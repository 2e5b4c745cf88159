"""Networks: building them, their first weights, and reading trained ones."""
