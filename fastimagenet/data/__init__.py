"""Image sets: reading them as users keep them, packing them into stores, and loading batches from those."""
