"""Columns and tables in every format. Missing values, categories and text are decoded here."""
