"""The task behind `bench`: timing windows of a real loader that feeds a step."""
