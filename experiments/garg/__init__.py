"""Garg et al.: What Can Transformers Learn In-Context?"""
