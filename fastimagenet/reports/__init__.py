"""Reading runs and logs, comparing them, and writing tables, pages and plots."""
