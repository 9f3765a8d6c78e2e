"""Looking at a user's objects and errors without running their code, and naming what is found."""
