"""Sweep r, what to update and the loss terms: the paper's Tables 3, 4 and 5. See docs/jobs.md."""

from _checkout import run_job

if __name__ == "__main__":
    raise SystemExit(run_job("sweep_adaptor"))
