"""Chooses the settings that `bench` times, and turns the timings into advice."""
