"""The adapter for Paddle."""
