"""Lazy arrays. A leaf reads values from storage, and a view is built on other sources."""
