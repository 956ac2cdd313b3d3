"""Compare adaptation methods: the paper's Tables 1, 2 and 6. See docs/jobs.md."""

from _checkout import run_job

if __name__ == "__main__":
    raise SystemExit(run_job("benchmark_adaptation"))
