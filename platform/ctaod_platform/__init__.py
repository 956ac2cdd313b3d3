"""Studies, the store, Ray Train, Ray Tune and Optuna, MLflow, and the command line."""
