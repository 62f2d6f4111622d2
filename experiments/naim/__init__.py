"""Naim, Fouilhé and Asher: Re-examining Learning Linear Functions in Context."""
