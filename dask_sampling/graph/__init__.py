"""The only builders of sampling graphs."""
