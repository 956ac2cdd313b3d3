"""Sweep tau1 and tau2, beside Direct-Test, always updating and Evenly-Skip. See docs/jobs.md."""

from _checkout import run_job

if __name__ == "__main__":
    raise SystemExit(run_job("sweep_skip"))
