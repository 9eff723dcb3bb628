"""Keys and values that outlive a prompt: stored on disk, compressed by eviction, and mended by RestoreKV."""
