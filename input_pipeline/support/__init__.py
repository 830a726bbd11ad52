"""What the other folders build on: kernels, vectors, threads, files, the cache and checks."""
