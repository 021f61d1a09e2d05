"""Scene sampling, augmentation and batching."""
