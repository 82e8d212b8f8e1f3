"""The plumbing behind the scripts. Nothing here needs reading in order to learn the method.

CONTRIBUTING.md has a map of the packages.
"""
