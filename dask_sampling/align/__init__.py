"""What a thing says of its rows and axes, and the one rule that compares two such things."""
