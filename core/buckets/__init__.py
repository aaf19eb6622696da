"""Object storage: S3 and compatibles, GCS and Azure.

`store.py` has the `Store` for a bucket, which `core.store.open_store` picks for a URL. Only this
folder imports obstore and botocore, and no error that leaves it quotes a credential.
"""
