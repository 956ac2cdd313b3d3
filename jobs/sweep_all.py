"""Run the three sweeps at once, and adapt the models that RAPT's sweep chose. See docs/jobs.md."""

from _checkout import run_job

if __name__ == "__main__":
    raise SystemExit(run_job("sweep_all"))
