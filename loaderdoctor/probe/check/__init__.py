"""The task behind `check`: reading through real workers and recording what happens."""
