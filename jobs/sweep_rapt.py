"""Sweep RAPT's cluster count over splits and seeds, beside plain training. See docs/generalization.md."""

from _checkout import run_job

if __name__ == "__main__":
    raise SystemExit(run_job("sweep_rapt"))
