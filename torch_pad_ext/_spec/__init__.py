"""Geometry, checks and layout rules, which the operators and their references share."""
