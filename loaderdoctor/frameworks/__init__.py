"""One adapter for each framework. No other part of the package may import a framework."""
