"""The public functions. They check their arguments and call the packages below."""
