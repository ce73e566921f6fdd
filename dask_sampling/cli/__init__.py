"""The command line."""

#: The exit status after Ctrl-C, as shells report it.
INTERRUPTED = 130
