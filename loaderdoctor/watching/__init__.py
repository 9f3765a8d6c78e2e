"""`watch`: following a whole job from outside. `inside/` is the part that runs in the job."""
