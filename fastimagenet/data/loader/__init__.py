"""From a store to batches on the device. A plan says what a batch holds; renderers and the prefetcher make it."""
