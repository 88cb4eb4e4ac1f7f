"""Device code that both GPU dialects share, each piece beside the host code that prepares its arguments.

Nothing here creates a tensor from nothing, because Gluon would want a layout for it. So these functions serve
whatever layout they are handed, and a tile of scores may hold its queries down the rows or across the columns.
"""
