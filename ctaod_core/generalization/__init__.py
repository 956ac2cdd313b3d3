"""Training for domains that no source shows: RAPT, and the other objectives."""
