"""The estimators. Each is a signature, and a rule of a few lines over `Steps`.

The keywords that they share are described in the package's docstring.
"""
