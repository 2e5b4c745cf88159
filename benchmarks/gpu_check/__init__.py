"""`make gpu-check`. It runs from a bare checkout with whichever Python has torch, and installs nothing for good."""
