"""Compare training objectives on cross-dataset splits. See docs/generalization.md."""

from _checkout import run_job

if __name__ == "__main__":
    raise SystemExit(run_job("benchmark_generalization"))
