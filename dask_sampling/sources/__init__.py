"""Arrays whose values are not at hand: leaves, which read, and views, which ask other sources."""
