"""Tracks which tokens' K/V is in which page, and plans the steps that compute what is missing.

This package works with integers only. The pages' contents belong to the runtime.
"""
