"""Plans and kernel launches. Nothing here knows of attention."""
