"""Train one source model, on one or many GPUs. See docs/jobs.md."""

from _checkout import run_job

if __name__ == "__main__":
    raise SystemExit(run_job("train_source"))
