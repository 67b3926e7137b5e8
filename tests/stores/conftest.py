from support.buckets import azurite, bucket, container, minio  # noqa: F401
