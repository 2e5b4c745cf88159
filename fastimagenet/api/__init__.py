"""`train` and `pack`, which put the other packages together. Python programs and the command line call them."""
