"""Writes files and stores, so that what appears is whole and nothing else is lost."""
