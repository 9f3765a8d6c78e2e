"""What runs in every probe process, whatever its task."""
