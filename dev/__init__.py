"""Development tools behind run.py. An installed pack never imports them."""
