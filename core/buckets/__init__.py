"""Object storage: S3 and compatibles, GCS and Azure."""
