"""Real libraries from PyPI on small generated data: pip install -e ".[test,integration]" first."""
