from support.buckets import azurite, bucket, container, google_bucket, minio  # noqa: F401
