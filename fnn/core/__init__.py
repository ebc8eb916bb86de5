"""Configs, their parts, and the binding of both to arrays. This package knows no layer."""
