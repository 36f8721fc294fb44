"""Engines: what spreads a model and its optimizer over the ranks."""
