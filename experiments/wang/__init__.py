"""Wang et al.: Can In-context Learning Really Generalize to Out-of-distribution Tasks?"""
