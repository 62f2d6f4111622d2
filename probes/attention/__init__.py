"""Where do the heads look, and what do they pass on?"""
