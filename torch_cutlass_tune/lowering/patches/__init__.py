"""Every function of torch that we wrap. ``table.py`` lists them."""
