"""Object detectors that adapt to data they were not trained on. Imports no Ray, MLflow or Optuna."""
