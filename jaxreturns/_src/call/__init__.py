"""From a user's arguments to a routine that has run: kinds of argument, refusals, and the ways to run."""
