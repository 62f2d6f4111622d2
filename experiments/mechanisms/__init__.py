"""mechicl's own experiments, on what lies behind the papers' findings."""
