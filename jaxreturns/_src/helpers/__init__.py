"""What surrounds the estimators: baselines, horizons, timestamps and a look at the data."""
