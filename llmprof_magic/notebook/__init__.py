"""The front door for IPython: the magics, and running a cell under them."""
