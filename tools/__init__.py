"""Benchmarks and doc generation. Run each from the repository's root: python -m tools.NAME"""
